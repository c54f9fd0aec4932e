"""One rank's end of the exchange, under `deep_ep`'s buffers, the layer and Mega MoE."""

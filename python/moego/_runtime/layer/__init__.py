"""The steps that `MoELayer` and Mega MoE are made of."""

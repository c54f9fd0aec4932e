"""Helpers in plain PyTorch that both `deep_gemm` and `deep_ep` offer, here so that each imports without the other."""

"""`moego demo`: a MoE layer through `deep_ep` and `deep_gemm`, checked against plain PyTorch."""

"""`moego bench`: times each family of kernels beside cuBLASLt and the card's own ceilings."""

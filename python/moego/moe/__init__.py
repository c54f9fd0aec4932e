"""A whole MoE layer, and its parts. `moego` itself has the public names."""

"""The GEMMs' public signatures. `compiled_dims` and `disable_ue8m0_cast` are accepted and have no effect."""

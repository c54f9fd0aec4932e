"""The GEMMs' public signatures. `compiled_dims` and `disable_ue8m0_cast` have no effect; `epilogue` must be None."""

"""The module paths of DeepEP 2."""

"""Tensor mathematics. Nothing here knows Pyro, pandas or any model."""

"""Sampling designs: their columns, and the variance of a weighted total under them."""

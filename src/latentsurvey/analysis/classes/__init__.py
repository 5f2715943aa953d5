"""Checking a fitted class model, and using its error rates."""

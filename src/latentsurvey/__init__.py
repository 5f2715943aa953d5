"""Latent trait and latent class models of survey measurement."""

"""Latent traits."""

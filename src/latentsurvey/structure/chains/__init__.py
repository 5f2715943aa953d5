"""Latent Markov chains: a class for each wave."""

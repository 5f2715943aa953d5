"""Variational families: the Gaussian over global parameters, and the factors of respondents."""

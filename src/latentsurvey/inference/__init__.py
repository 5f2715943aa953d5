"""Fitting algorithms. They see a `Program` and know no particular model."""

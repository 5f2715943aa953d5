"""The public specifications."""

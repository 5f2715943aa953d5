"""Reading survey data and coding its answers. Nothing here imports torch."""

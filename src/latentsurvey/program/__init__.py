"""What every model is made of: named parameters, and a likelihood that sums over latent states."""

"""Latent attention over chosen keys: what it adds to the dense kernels, on any chip."""

"""Latent attention over all of a request's keys."""

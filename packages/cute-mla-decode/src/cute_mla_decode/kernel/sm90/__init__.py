"""Latent attention on Hopper."""

from .config import MlaSm90

__all__ = ["MlaSm90"]

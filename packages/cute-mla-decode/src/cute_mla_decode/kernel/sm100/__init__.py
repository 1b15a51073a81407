"""Latent attention on Blackwell."""

from .config import MlaSm100

__all__ = ["MlaSm100"]

"""Latent attention on Blackwell."""

from .spec import MlaSm100

__all__ = ["MlaSm100"]

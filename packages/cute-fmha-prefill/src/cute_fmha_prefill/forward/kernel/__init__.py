"""The roles that both chips' forward kernels share; `sm90` and `sm100` have the rest."""

"""The roles that both chips' kernels share, dense and sparse; `sm90` and `sm100` have the rest."""

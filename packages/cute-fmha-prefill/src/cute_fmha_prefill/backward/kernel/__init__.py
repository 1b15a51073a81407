"""The preprocess and postprocess kernels, and the roles that both chips' main kernels share."""

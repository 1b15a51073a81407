"""Describes PyTorch's tensors to the kernel packages, and runs their plans on its streams."""

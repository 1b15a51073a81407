"""The host side of a kernel: its spec, the cache and compiler, the GPUs, and the launch."""

"""The `cute-attention` command."""

"""Blackwell's matrix instructions and tensor memory."""

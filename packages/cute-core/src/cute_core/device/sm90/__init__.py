"""Hopper's matrix instructions and accumulator layout."""

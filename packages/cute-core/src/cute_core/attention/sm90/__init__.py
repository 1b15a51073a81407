"""Keeps Hopper's truncating accumulators accurate over long rows."""

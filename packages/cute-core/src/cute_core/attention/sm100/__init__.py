"""Keeps Blackwell's accumulators accurate over long rows."""

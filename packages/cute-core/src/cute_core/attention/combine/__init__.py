"""The kernel that merges partial attention results by their LSE."""

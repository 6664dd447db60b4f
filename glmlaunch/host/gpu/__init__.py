"""Every reading of a GPU."""

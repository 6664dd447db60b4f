"""Renaming, removing and pruning profiles."""

"""Measure a rung on a real server, and record what happened."""

"""Gather what a launch depends on, gate it, and exec the server."""

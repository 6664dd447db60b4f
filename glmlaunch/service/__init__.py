"""Operate a profile as a systemd service: its unit, its rung, its pinned build and its state."""

"""The settings with which a coding agent or an SDK uses a launch."""

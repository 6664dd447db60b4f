from glmlaunch.engine.command import build_command, server_environment

__all__ = ["build_command", "server_environment"]

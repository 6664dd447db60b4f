"""Write the admitted rungs for other tools."""

from glmlaunch.export.admitted import Entry, Export
from glmlaunch.export.router import router_preset
from glmlaunch.export.script import shell_script
from glmlaunch.export.swap import swap_config

__all__ = ["Entry", "Export", "router_preset", "shell_script", "swap_config"]

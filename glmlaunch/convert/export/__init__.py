"""Write the admitted rungs for other tools."""

from glmlaunch.convert.export.admitted import Entry, Export
from glmlaunch.convert.export.router import router_preset
from glmlaunch.convert.export.script import shell_script
from glmlaunch.convert.export.swap import swap_config

__all__ = ["Entry", "Export", "router_preset", "shell_script", "swap_config"]

"""Launch llama-server only in configurations that were measured on this machine. See docs/reference/api.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from glmlaunch.version import __version__

if TYPE_CHECKING:
    from glmlaunch.core.flags import Flag
    from glmlaunch.core.rung import Rung
    from glmlaunch.errors import BadInput, GlmlaunchError, Mismatch, NotNow, Refused
    from glmlaunch.home import Home
    from glmlaunch.launch.admission import Launch, admit
    from glmlaunch.launch.ladder import Row, ladder
    from glmlaunch.launch.launcher import Launcher
    from glmlaunch.launch.verification import Verification, verify

__all__ = [
    "BadInput", "Flag", "GlmlaunchError", "Home", "Launch", "Launcher", "Mismatch", "NotNow", "Refused", "Row",
    "Rung", "Verification", "__version__", "admit", "ladder", "verify",
]  # fmt: skip

_MODULES = (
    "errors",
    "core.flags",
    "core.rung",
    "home",
    "launch.launcher",
    "launch.admission",
    "launch.ladder",
    "launch.verification",
)


def __getattr__(name: str) -> Any:
    """Import on first use, so that each command loads only what it needs."""
    for module in _MODULES if name in __all__ else ():
        if hasattr(found := import_module(f"{__name__}.{module}"), name):
            return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

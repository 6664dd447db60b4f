"""Which of a launch's variables go into its profile: all that are not known to change nothing."""

import re
from collections.abc import Collection

from glmlaunch.core.secrets import looks_secret
from glmlaunch.core.variables import is_setting
from glmlaunch.engine.llamacpp.flags import SECRET_FLAGS
from glmlaunch.importer.read import gpus
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.invocation import Invocation
from glmlaunch.importer.read.unknowns import first_marker

# Those of a login, a terminal, a service manager, a container's image, and of downloads, which a profile never makes.
_NO_EFFECT = re.compile(
    r"_|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|HOSTNAME|MAIL|LANG|LANGUAGE|TZ|(COLOR)?TERM|(WAYLAND_)?DISPLAY|EDITOR|VISUAL"
    r"|PAGER|LS_COLORS|NO_COLOR|STY|TMUX(_PANE)?|INVOCATION_ID|JOURNAL_STREAM|DEBIAN_FRONTEND|P[UG]ID|(?i:NO_PROXY)"
    r"|NVIDIA_(DRIVER_CAPABILITIES|REQUIRE_\w+)|(LC|SSH|DBUS|XDG|SYSTEMD|SUDO|HF|HUGGINGFACE)_\w+|PYTHON\w+"
)
_GIVEN_GPUS = "NVIDIA_VISIBLE_DEVICES"
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


def kept_variables(invocation: Invocation, taken: Collection[str], context: Context) -> dict[str, str]:
    """`taken` are those that were read as flags."""
    kept = {}
    for name, value in invocation.env.items():
        if name in taken or name in SECRET_FLAGS.values() or name in ("PATH", "HOME"):
            continue
        if why := _why_not(name, value, invocation, context):
            context.leave_out(invocation.place, f"the variable {name}, which {why}")
        else:
            kept[name] = path_list(value, context) if name.startswith("LD_") else context.unknowns.require(value)
    return _with_gpus(kept, invocation, context)


def path_list(value: str, context: Context) -> str:
    """`/new:$OLD` is written to work whether or not OLD is set."""
    return context.unknowns.require(":".join(filter(context.unknowns.without_unset, value.split(":"))))


def _why_not(name: str, value: str, invocation: Invocation, context: Context) -> str | None:
    if looks_secret(name) or context.secrets.found_in(value):
        return "holds a secret"
    if _NO_EFFECT.fullmatch(name) or not name.isidentifier() or (name.startswith("LLAMA_ARG_") and context.table):
        return "does not change the launch"
    if name.startswith(("LD_", "LLAMA_CACHE")) and invocation.container:
        return "names paths inside the container"
    if is_setting(name):
        return None
    if name in context.expanded or name in context.expanded_by_unit:
        return "the file sets for its own use"
    if first_marker(value):
        return "can't be known without running the file"
    # A process has all of a login's variables, and a secret among them can have any name.
    return "came with the process and may be private" if invocation.is_running else None


def _with_gpus(env: dict[str, str], invocation: Invocation, context: Context) -> dict[str, str]:
    if invocation.container is None or invocation.is_running:
        return env
    by_variable = env.pop(_GIVEN_GPUS, "all").split(",")
    given = [context.unknowns.require(name) for name in invocation.container.gpus or by_variable]
    visible = gpus.visible(given, env.get(_VISIBLE_GPUS))
    if visible is None or visible == env.get(_VISIBLE_GPUS):
        return env
    if "CUDA_DEVICE_ORDER" not in env and visible[:1].isdigit():
        context.warn(
            invocation.place,
            f"The container's GPUs become {_VISIBLE_GPUS}={visible}. CUDA numbers the fastest first, so with "
            'different cards add CUDA_DEVICE_ORDER = "PCI_BUS_ID" to [env].',
        )
    return env | {_VISIBLE_GPUS: visible}

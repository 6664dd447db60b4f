"""A process that brings a service back when glmlaunch can't, because it was interrupted or killed."""

import contextlib
import logging
import os
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

from glmlaunch.service.unit.managed import Service

# `read` fails when its stdin closes without a line, which even our SIGKILL brings about.
_WATCH = "trap '' INT TERM HUP PIPE; read _ && exit 0; failed=0"


class Guardian:
    """Runs `steps`, which are shell commands, when its block is left or this process ends, unless dismissed."""

    def __init__(self, steps: Iterable[str], environ: Mapping[str, str]) -> None:
        self.script = "\n".join([_WATCH, *(f"{step} || failed=1" for step in steps), "exit $failed"])
        self.environ = {**environ, "PATH": os.pathsep.join(filter(None, [environ.get("PATH"), os.defpath]))}
        self.failed = False

    def __enter__(self) -> "Guardian":
        logging.getLogger(__name__).debug("start a shell that waits to run: %s", self.script.removeprefix(_WATCH))
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", self.script],
            env=self.environ,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            # It shares the lock of `home_lock.changing`, so the next `use` waits for it.
            close_fds=False,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._release(b"")

    def dismiss(self) -> None:
        self._release(b"\n")

    def _release(self, line: bytes) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(BrokenPipeError):
                self._process.communicate(line)
            self.failed = self._process.wait() != 0


def writing(path: Path, text: str) -> str:
    """The step that replaces a file whole."""
    draft = shlex.quote(str(path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")))
    write = f"(set -C; printf %s {shlex.quote(text)} >{draft})"
    return f"{write} && sync {draft} && mv -fT {draft} {shlex.quote(str(path))}"


def stopping(service: Service) -> str:
    return shlex.join(service.manager.argv("stop", service.unit))


def starting(service: Service) -> str:
    """It does not wait for the load. Starts by hand count towards the start limit, so that is cleared first."""
    steps = (service.manager.argv(*verb, service.unit) for verb in (["reset-failed"], ["start", "--no-block"]))
    return "; ".join(map(shlex.join, steps))

"""What a report knows, whatever its format."""

import contextlib
import os
import shlex
from dataclasses import dataclass
from datetime import UTC, datetime

from glmlaunch.core.flags import Flag, FlagSpec, FlagTable, Role
from glmlaunch.core.measurement import Measurement, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.core.secrets import MASK
from glmlaunch.core.setup import BuildFile, Setup, WeightFile
from glmlaunch.errors import GlmlaunchError
from glmlaunch.export.confidential import Redactor
from glmlaunch.gate.differences import describe_gpu
from glmlaunch.launch.ladder import Row, ladder
from glmlaunch.launch.launcher import Launcher

_SYSTEM_FACTS = ("CPU", "RAM", "driver")
_SHOWN_DIGITS = 16
_LOG_TAIL_BYTES, _LOG_LINES, _LOG_WIDTH = 8192, 8, 240


@dataclass(frozen=True)
class Facts:
    """All that a report says.

    `setups` has each distinct setup in words, and `setup_of` the place among them of each record's, from 1.
    Text from a record or a profile goes through `redact` on its way out.
    """

    launcher: Launcher
    rows: list[Row]
    setups: list[dict[str, str]]
    setup_of: dict[str, int]
    record_count: int
    written: datetime
    redact: Redactor

    @property
    def profile(self) -> str:
        return self.launcher.profile.name

    def setup_number(self, row: Row) -> int | None:
        return self.setup_of[_key(row.record)] if row.record else None

    def whole(self, record: Summary) -> Measurement | None:
        """The record with its samples, unless it has gone since the ladder was read."""
        with contextlib.suppress(GlmlaunchError):
            return self.launcher.records.read(Rung.parse(record.rung), record.id)
        return None

    def log_tail(self, record: Summary) -> str:
        path = self.launcher.records.path(Rung.parse(record.rung), record.id, ".log")
        if not path.is_file() or not os.access(path, os.R_OK):
            return ""
        with path.open("rb") as file:
            start = file.seek(max(path.stat().st_size - _LOG_TAIL_BYTES, 0))
            # A line that is cut could end a secret or a path that nothing would recognise.
            lines = self.redact(file.read().decode(errors="replace")).splitlines()[bool(start) :]
        return "\n".join([line[:_LOG_WIDTH].rstrip() for line in lines if line.strip()][-_LOG_LINES:])


def gather(launcher: Launcher) -> Facts:
    """Needs neither the build nor the model: the setups are those that the records carry."""
    from glmlaunch.engine.llamacpp.known import known_flags

    rows = ladder(launcher)
    numbers: dict[tuple[tuple[str, str], ...], int] = {}
    setup_of = {}
    for record in (row.record for row in rows if row.record):
        described = tuple(_described(record.setup, known_flags()).items())
        setup_of[_key(record)] = numbers.setdefault(described, len(numbers) + 1)
    count = sum(len(launcher.records.history(rung).records) for rung in launcher.records.rungs())
    redact = Redactor(launcher.home, launcher.profile)
    return Facts(launcher, rows, list(map(dict, numbers)), setup_of, count, datetime.now(UTC), redact)


def _key(record: Summary) -> str:
    return f"{record.rung} {record.id}"


def _described(setup: Setup, table: FlagTable) -> dict[str, str]:
    """Files go by name and hash. What the rung sets is left to the rung."""
    flags = [word for flag in setup.passed_flags for word in _public(flag, table)]
    variables = [f"{name}={_variable(name, value, table)}" for name, value in setup.env.items()]
    wrapper = [os.path.basename(setup.wrapper[0]), *setup.wrapper[1:]] if setup.wrapper else []
    facts = {
        "build": setup.version,
        "build files": "\n".join(map(_build_file, setup.build)),
        "architecture": setup.architecture,
        "weights": "\n".join(map(_weight_file, setup.weights)),
        "GPU": "\n".join(map(describe_gpu, setup.gpus)) or "none",
        **{name: setup.system.get(name, "") for name in _SYSTEM_FACTS},
        "flags": shlex.join(flags),
        "variables": "\n".join(variables),
        "wrapper": shlex.join(wrapper),
    }
    return {name: value for name, value in facts.items() if value}


def _public(flag: Flag, table: FlagTable) -> tuple[str, ...]:
    spec = table.spec(flag.name)
    if spec.has(Role.UNPUBLISHED | Role.OWNED):
        return ()
    return (flag.name, _file_names(spec, flag.values[0])) if flag.values and spec.has(Role.PATH) else flag.words


def _variable(name: str, value: str, table: FlagTable) -> str:
    spec = table.set_by(name)
    if spec and spec.has(Role.UNPUBLISHED):
        return MASK
    return _file_names(spec, value) if spec and spec.has(Role.PATH) else value


def _file_names(spec: FlagSpec, value: str) -> str:
    return ",".join(os.path.basename(path.rstrip("/")) + scale for path, scale in spec.paths(value))


def _build_file(file: BuildFile) -> str:
    kind, digest = ("SHA-256", file.sha256) if file.sha256 else ("MD5", file.md5)
    return os.path.basename(file.path) + (f", {kind} {digest[:_SHOWN_DIGITS]}" if digest else "")


def _weight_file(file: WeightFile) -> str:
    role = "" if file.role == "model" else f"{file.role}: "
    return f"{role}{os.path.basename(file.path)}, {file.size:,} bytes, header {file.header_sha256[:_SHOWN_DIGITS]}"

"""The runs of a profile and how each ended. They are kept in a cache folder, since `serve` never writes the home."""

import contextlib
import hashlib
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.host.cache import cache_folder
from glmlaunch.host.files import replace_file
from glmlaunch.service.runs.stops import NOTE_VARIABLE, Stop, explain, read_note

FAULTS = ("crash", "oom", "hung")
_BEFORE_A_SERVER = ("refused", "unavailable", "setup")
_SYSTEM_CACHE = Path("/var/cache/glmlaunch")
_KEPT_RUNS = 200
_MISTAKEN_FOR = {"hung": ("crash", "stopped"), "stopped": ("crash", "timeout")}
# `watch` notes a cause, and then takes up to this long to end the server.
_SAME_STOP_S = 70


@dataclass
class Run:
    """One server that `serve` became. `pid` is a wrapper's if that forks, and `window` the tokens of one slot.

    `target`, `name`, `overlay` and `record` say what it is, and which measurement admitted it. A fallback has the
    launch that it runs `instead_of`, and `why`. `ended`, `cause` and `message` say how it ended, if that is known.

    Its prompt cache holds a conversation of `cache_tokens`. It has a `cache_identity` if it keeps its
    conversations, and then `restored` and `saved` say what became of them.
    """

    pid: int
    started: float
    target: str
    window: int | None = None
    name: str | None = None
    overlay: Sequence[Sequence[str]] = ()
    record: str | None = None
    was_up: bool = False
    instead_of: str | None = None
    why: str | None = None
    ended: float | None = None
    cause: str | None = None
    message: str | None = None
    has_answered: bool = False
    has_restored: bool = False
    cache_tokens: int = 0
    cache_identity: dict[str, str] | None = None
    restored: str | None = None
    saved: str | None = None

    @property
    def movable_tokens(self) -> int:
        """The longest conversation that a request of ours may push out of its slot. A stop saves only the slots."""
        return 0 if self.cache_identity else self.cache_tokens


@dataclass
class Ledger:
    """A profile's newest runs, oldest first. `totals` counts the endings of all runs by cause.

    A file that is damaged or can't be written costs the count, and never a start. Only root can read that of a
    made-up user; for others it `is_hidden`.
    """

    path: Path
    runs: list[Run] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)
    is_hidden: bool = False

    @classmethod
    def of(cls, home: Home, profile: str) -> "Ledger":
        """The one that a `serve` with this environment writes: its unit's, or else its user's."""
        note = home.environ.get(NOTE_VARIABLE)
        return cls.read(Path(note).parent if note else cache_folder(home.environ) / profile, home)

    @classmethod
    def all_of(cls, home: Home, profile: str) -> list["Ledger"]:
        """That one, and the system unit's."""
        own, systems = cls.of(home, profile), cls.read(_SYSTEM_CACHE / profile, home)
        return [own] if own.path == systems.path else [own, systems]

    @classmethod
    def everyones(cls, home: Home) -> list["Ledger"]:
        """Those of every profile and home that this user can read."""
        folders = (cache_folder(home.environ), _SYSTEM_CACHE)
        return [cls._load(path) for folder in folders for path in folder.glob("*/runs-*.json")]

    @classmethod
    def read(cls, folder: Path, home: Home) -> "Ledger":
        digest = hashlib.sha256(os.fsencode(os.path.realpath(home.path))).hexdigest()[:12]
        return cls._load(folder / f"runs-{digest}.json")

    @classmethod
    def _load(cls, path: Path) -> "Ledger":
        try:
            stored = json.loads(path.read_bytes())
            ledger = cls(path, [Run(**run) for run in stored["runs"]], Counter(stored["totals"]))
            _require_numbers(ledger)
        except PermissionError:
            return cls(path, is_hidden=True)
        except (OSError, ValueError, TypeError, KeyError):
            return cls(path)
        note = read_note(path.parent)
        if ledger.runs and note and note.time >= ledger.runs[-1].started:
            cause, message = explain(*note.ending, was_up=ledger.runs[-1].was_up)
            if cause not in _BEFORE_A_SERVER:
                ledger._end(ledger.runs[-1], cause, message, note.time)
        return ledger

    @property
    def conversations(self) -> Path:
        """The folder of the conversations that these runs keep."""
        return self.path.with_name(self.path.stem.replace("runs", "conversations"))

    def _end(self, run: Run, cause: str, message: str, at: float | None = None) -> None:
        """Keep the earliest cause: systemd reports a server that `watch` ended as killed."""
        if run.cause is None:
            run.ended, run.cause, run.message = at or time.time(), cause, message
            self.totals[cause] += 1

    def record(self, run: Run, cause: str, message: str) -> None:
        """Write how a run ended."""
        self._change(run, lambda ledger, known: ledger._end(known, cause, message))

    def update(self, run: Run, **facts: object) -> None:
        """Write new values for some of a run's fields."""
        self._change(run, lambda _, known: vars(known).update(facts))

    def _change(self, run: Run, change: Callable[["Ledger", Run], None]) -> None:
        """In the file as it is now. A run that `serve` did not start is added."""
        ledger = self._load(self.path)
        known = next((each for each in ledger.runs if (each.pid, each.started) == (run.pid, run.started)), None)
        if known is None:
            ledger.runs.append(run)
        change(ledger, known or run)
        ledger.save()

    def save(self) -> None:
        text = json.dumps({"runs": [asdict(run) for run in self.runs[-_KEPT_RUNS:]], "totals": self.totals})
        with contextlib.suppress(OSError):
            replace_file(self.path, text.encode(), durable=False)
            # The unit's umask would hide it from an operator who is not the unit's user.
            self.path.chmod(0o644)

    def last_stop(self, systemds: Stop | None) -> Stop | None:
        """As systemd tells it, except that it takes a hang or a forced stop for something else."""
        run = next((run for run in reversed(self.runs) if run.cause), None)
        if run is None or (systemds and systemds.cause not in _MISTAKEN_FOR.get(run.cause or "", ())):
            return systemds
        if systemds and systemds.ago_s is not None and time.time() - systemds.ago_s > (run.ended or 0) + _SAME_STOP_S:
            return systemds
        return Stop(run.cause or "", run.message or "", max(time.time() - (run.ended or 0), 0))

    @property
    def faults_in_a_row(self) -> int:
        causes = [run.cause for run in reversed(self.runs) if run.cause]
        return next((count for count, cause in enumerate(causes) if cause not in FAULTS), len(causes))


def _require_numbers(ledger: Ledger) -> None:
    numbers = [number for run in ledger.runs for number in (run.pid, run.started, run.ended or 0, run.window or 0)]
    numbers += [run.cache_tokens for run in ledger.runs]
    if not all(isinstance(number, int | float) for number in (*numbers, *ledger.totals.values())):
        raise ValueError


def crashes(home: Home, profile: str, within_s: float | None = None) -> Counter[str]:
    """The crashes and hangs of each launch since the last `use`, under the system unit and as this user."""
    since = max(time.time() - within_s if within_s else 0, _chosen_at(home, profile))
    runs = (run for ledger in Ledger.all_of(home, profile) for run in ledger.runs)
    return Counter(run.target for run in runs if run.cause in FAULTS and (run.ended or 0) > since)


def _chosen_at(home: Home, profile: str) -> float:
    """The choice's own date clears the count, so `use` needs no access to the unit's folder."""
    with contextlib.suppress(GlmlaunchError):
        if chosen := home.selection(profile).chosen:
            return chosen.timestamp()
    return 0

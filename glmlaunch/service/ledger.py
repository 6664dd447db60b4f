"""The runs of a profile and how each ended. They are kept in a cache folder, since `serve` never writes the home."""

import contextlib
import hashlib
import json
import os
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

from glmlaunch.home import Home
from glmlaunch.host.cache import cache_folder
from glmlaunch.host.files import replace_file
from glmlaunch.service.stops import NOTE_VARIABLE, explain, read_note

FAULTS = ("crash", "oom", "hung")
_BEFORE_A_SERVER = ("refused", "unavailable", "setup")
_SYSTEM_CACHE = Path("/var/cache/glmlaunch")
_KEPT_RUNS = 200


@dataclass
class Run:
    """One server that `serve` became. `pid` is a wrapper's if that forks, and `window` the tokens of one slot.

    A fallback has the launch that it runs `instead_of`, and `why`. The last three say how it ended, if that is known.
    """

    pid: int
    started: float
    target: str
    window: int | None = None
    instead_of: str | None = None
    why: str | None = None
    ended: float | None = None
    cause: str | None = None
    message: str | None = None


@dataclass
class Ledger:
    """A profile's newest runs, oldest first. `totals` counts the endings of all runs by cause.

    A file that is damaged or can't be written costs the count, and never a start.
    """

    path: Path
    runs: list[Run] = field(default_factory=list)
    totals: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, home: Home, profile: str) -> "Ledger":
        """The one that a `serve` with this environment writes: its unit's, or else its user's."""
        note = home.environ.get(NOTE_VARIABLE)
        return cls.read(Path(note).parent if note else cache_folder(home.environ) / profile, home)

    @classmethod
    def read(cls, folder: Path, home: Home) -> "Ledger":
        digest = hashlib.sha256(os.fsencode(os.path.realpath(home.path))).hexdigest()[:12]
        path = folder / f"runs-{digest}.json"
        try:
            stored = json.loads(path.read_bytes())
            ledger = cls(path, [Run(**run) for run in stored["runs"]], Counter(stored["totals"]))
        except (OSError, ValueError, TypeError, KeyError):
            return cls(path)
        note = read_note(folder)
        if ledger.runs and note and note.time >= ledger.runs[-1].started:
            cause, message = explain(*note.ending)
            if cause not in _BEFORE_A_SERVER:
                ledger.end(ledger.runs[-1], cause, message, note.time)
        return ledger

    def end(self, run: Run, cause: str, message: str, at: float | None = None) -> None:
        """The first word stands: to systemd, a server that `watch` ended was merely killed."""
        if run.cause is None:
            run.ended, run.cause, run.message = at or time.time(), cause, message
            self.totals[cause] += 1

    def save(self) -> None:
        text = json.dumps({"runs": [asdict(run) for run in self.runs[-_KEPT_RUNS:]], "totals": self.totals})
        with contextlib.suppress(OSError):
            replace_file(self.path, text.encode(), durable=False)
            # The unit's umask would hide it from an operator who is not the unit's user.
            self.path.chmod(0o644)

    @property
    def last_ended(self) -> Run | None:
        return next((run for run in reversed(self.runs) if run.cause), None)

    @property
    def faults_in_a_row(self) -> int:
        causes = [run.cause for run in reversed(self.runs) if run.cause]
        return next((count for count, cause in enumerate(causes) if cause not in FAULTS), len(causes))


def crashes(home: Home, profile: str, within_s: float | None = None) -> Counter[str]:
    """The crashes and hangs of each launch since the last `use`, under the system unit and as this user.

    The saved choice's own date is what clears them, so `use` needs no access to the unit's folder.
    """
    since = time.time() - within_s if within_s else 0
    with contextlib.suppress(OSError):
        since = max(since, home.selection_path(profile).stat().st_mtime)
    ledgers = {each.path: each for each in (Ledger.of(home, profile), Ledger.read(_SYSTEM_CACHE / profile, home))}
    runs = (run for ledger in ledgers.values() for run in ledger.runs)
    return Counter(run.target for run in runs if run.cause in FAULTS and (run.ended or 0) > since)

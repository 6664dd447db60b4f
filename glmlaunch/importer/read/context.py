"""What one import shares between formats: its inputs, its notes and its budget."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from glmlaunch.core.flags import FlagSpec, FlagTable
from glmlaunch.core.names import slug
from glmlaunch.core.secrets import looks_secret
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Note, Place
from glmlaunch.importer.read.pasted import straighten
from glmlaunch.importer.read.secrets import Secrets
from glmlaunch.importer.read.shell_syntax import Script
from glmlaunch.importer.read.unknowns import MARKER, Unknown, Unknowns
from glmlaunch.text import decode

_EVERYDAY_VARIABLES = ("HOME", "PATH", "USER", "LOGNAME", "SHELL")


class Context:
    """One import. `only` names the entries that are wanted, where not all are."""

    def __init__(
        self,
        settings: Mapping[str, str],
        environ: Mapping[str, str],
        table: FlagTable | None,
        only: Collection[str] = (),
    ) -> None:
        self.only = only
        self.settings = settings
        self.environ = environ
        self.table = table
        self.unknowns = Unknowns()
        self.secrets = Secrets()
        self.warnings: dict[Note, None] = {}
        self.left_out: dict[Note, None] = {}
        # What keeps strangers from the file's servers, other than a key of their own.
        self.guard: str | None = None
        self.used_settings: set[str] = set()
        # The variables that the file itself reads.
        self.expanded: set[str] = set()
        # Those that a unit's command line reads. A script that sets them again does not undo that.
        self.expanded_by_unit: set[str] = set()
        # Names asked for and never set, in order: the likely reason when a script launches nothing.
        self.missed: dict[str, Place] = {}
        # The last command of which not even the program is known: another such reason.
        self.unknown_command: Unknown | None = None
        # The binaries and images that some launch has shown to be ik_llama.cpp.
        self.fork_programs: set[str] = set()
        self._lacks_a_file = False
        self._texts: dict[Path, str] = {}
        self._scripts: dict[tuple[str, Place], Script] = {}
        self._made_up_names: dict[Place, list[str]] = {}
        self._steps = 0
        self._depth = 0
        for name, value in settings.items():
            self.secrets.watch(name, value)

    def flag(self, name: str) -> FlagSpec | None:
        return (self.table.get(name) if self.table else None) or LLAMA_CPP.known_flags().get(name)

    def warn(self, place: Place, text: str) -> None:
        self.warnings[Note(place, text)] = None

    def leave_out(self, place: Place, what: str) -> None:
        self.left_out[Note(place, what)] = None

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For trial runs, whose notes are not about the launch that was asked for."""
        kept = self.warnings, self.left_out
        self.warnings, self.left_out = {}, {}
        try:
            yield
        finally:
            self.warnings, self.left_out = kept

    @contextmanager
    def entry(self, name: str | None, place: Place) -> Iterator[None]:
        """Around the reading of one entry of several. A fault in one that is not wanted stops nothing."""
        try:
            yield
        except BadInput as error:
            if not name or not self.only or {name, slug(name)} & {*self.only} or error.kind == ErrorKind.TOO_LARGE:
                raise
            self.leave_out(place, f"{name}, which can't be read. {error.message}")

    def spend(self, place: Place, characters: int = 0) -> None:
        self._steps += 1 + characters // limits.CHARACTERS_PER_STEP
        limits.STEPS.check(self._steps, place)

    def sized(self, text: str, place: Place) -> str:
        limits.VALUE_LENGTH.check(len(text), place)
        self.spend(place, len(text))
        return text

    @contextmanager
    def nested(self, place: Place) -> Iterator[None]:
        limits.NESTING.check(self._depth + 1, place)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def setting(self, name: str) -> str | None:
        self.used_settings.add(name)
        return self.settings.get(name)

    def outside(self, name: str, place: Place) -> str | None:
        """A variable that the file expects from whoever starts it."""
        if (value := self.setting(name)) is not None:
            return value
        if (value := self.environ.get(name)) is None:
            self.missed.setdefault(name, place)
        elif looks_secret(name):
            return self.unknowns.marker(Unknown(name, place, "it is named like a secret, so it is not read"))
        elif name not in _EVERYDAY_VARIABLES:
            self.warn(place, f"{name} is taken from the current environment.")
        return value

    def unseen_secret(self, name: str, place: Place) -> str | None:
        """For a variable that a container is handed by name. Without its key, the profile would answer everyone."""
        return self.unknown(name, place, "it is set where the container starts") if looks_secret(name) else None

    def unset(self, name: str, place: Place) -> str:
        return self.unknowns.marker(Unknown(name, place, "nothing sets it", unset=not self._lacks_a_file))

    def unknown(self, name: str, place: Place, reason: str) -> str:
        value = self.setting(name)
        return self.unknowns.marker(Unknown(name, place, reason)) if value is None else value

    def made_up_name(self, place: Place, source: str) -> str:
        """A name for `--set` where the file has none: LINE_12, then LINE_12_2."""
        sources = self._made_up_names.setdefault(place, [])
        if source not in sources:
            self.spend(place, len(sources))
            sources.append(source)
        nth = sources.index(source) + 1
        return f"LINE_{place.line}" + (f"_{nth}" if nth > 1 else "")

    def read(self, path: Path) -> str:
        """Clean text. Raises OSError, since callers differ on whether a file may be absent."""
        if path not in self._texts:
            limits.FILES.check(len(self._texts) + 1, path)
            # Opening a pipe or a device could block for ever.
            if "\0" in str(path) or not stat.S_ISREG(os.stat(path).st_mode):
                raise OSError(0, "Not a regular file")
            with path.open("rb") as file:
                raw = file.read(limits.FILE_BYTES.most + 1)
            if raw.startswith(b"GGUF"):
                raise BadInput(f"{path} is a model, not a launch file.", "Make a profile for it with `glmlaunch init`.")
            limits.FILE_BYTES.check(len(raw), path)
            self._texts[path] = self.clean(decode(raw, path), path)
        return self._texts[path]

    def parsed(self, text: str, start: Place) -> Script:
        """Once, though each row of a table goes through it again."""
        if (text, start) not in self._scripts:
            self.spend(start, 4 * len(text))
            self._scripts[text, start] = Script(text, start)
        return self._scripts[text, start]

    def clean(self, text: str, source: object) -> str:
        if "\0" in text or MARKER.search(text):
            raise BadInput(f"{source} is not plain text.", "Give the script, unit or YAML file, saved as UTF-8.")
        return straighten(text)

    def read_side_file(self, path: Path, place: Place, *, optional: bool) -> str | None:
        """A file of settings that the launch file names."""
        try:
            return self.read(path)
        except OSError as error:
            problem = f"{MARKER.sub('?', str(path))} can't be read ({error.strerror})"
            if optional and isinstance(error, FileNotFoundError):
                self.leave_out(place, f"the optional file {path}, which does not exist")
                return None
        return self.instead_of_file(problem, place)

    def instead_of_file(self, problem: str, place: Place) -> str:
        """The `--set` values, as the text of a settings file that can't be read."""
        if not self.settings:
            raise BadInput(
                f"{place}: {problem}, and it may hold settings.",
                "Put the file there, or give what it holds with --set NAME=VALUE.",
            )
        self._lacks_a_file = True
        self.warn(place, f"{problem}; the --set values are used in its place.")
        return "".join(f"{name}={_quoted(self.setting(name) or '')}\n" for name in self.settings if name.isidentifier())


def _quoted(value: str) -> str:
    """In the one form that shell, systemd and compose all read alike."""
    return '"' + "".join("\\" + char if char in '\\"$' else char for char in value) + '"'

"""A build of llama-server: the files that it would load now, and what those files can do."""

import hashlib
import logging
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from glmlaunch.core.command import WORKING_FOLDER
from glmlaunch.core.flags import FlagSpec, FlagTable
from glmlaunch.core.secrets import shown_arguments
from glmlaunch.core.setup import EXECUTABLE, BuildFile
from glmlaunch.engine.engines import BY_NAME, ENGINES, IK, engine_with_help
from glmlaunch.engine.llamacpp.config import applied_keys
from glmlaunch.engine.log import bad_argument
from glmlaunch.engine.protocol import Engine
from glmlaunch.engine.strings import search
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.host import elf
from glmlaunch.host.cache import Cache
from glmlaunch.host.files import file_error
from glmlaunch.host.hashes import file_hash

log = logging.getLogger(__name__)
_OWN_LIBRARY = re.compile(r"lib(llama|ggml|mtmd|llava|cpp-httplib)[^/]*\.so[^/]*")
_ANSWER_TIMEOUT_S = 120
# The fields of a FlagSpec that --help gives. Its role is not cached, since a new release can change that.
_HELP_FIELDS = 6


def is_own_library(path: str) -> bool:
    return bool(_OWN_LIBRARY.fullmatch(os.path.basename(path)))


def library_role(path: str) -> str:
    """What a library is to its build: its name without the version."""
    return os.path.basename(path).partition(".so")[0]


class Build:
    """The build behind `binary`, as it resolves in the server's environment `env`.

    `if_absent` says how to get it back, where the profile's `binary` is not the one to look at.
    """

    def __init__(self, binary: str, env: Mapping[str, str], cache: Cache, if_absent: str | None = None) -> None:
        self.binary = binary
        self.if_absent = if_absent or "Mount its disk, or correct `binary` in the profile."
        self.executable = os.path.realpath(binary)
        self.env = env
        self.cache = cache
        self._complaints: dict[tuple[str, ...], str | None] = {}

    @cached_property
    def loader(self) -> str | None:
        if not os.path.exists(self.executable):
            raise NotNow(f"The binary {self.binary} is absent.", self.if_absent, kind=ErrorKind.ABSENT)
        try:
            loader = elf.interpreter(self.executable)
        except OSError as error:
            raise file_error("read the binary", self.binary, error) from None
        except ValueError as error:
            with open(self.executable, "rb") as file:
                if file.read(2) == b"#!":
                    raise BadInput(
                        f"{self.binary} is a wrapper script, so the program that it starts can't be verified.",
                        "Name the real llama-server as `binary`; put the rest in `wrapper`, [args] and [env].",
                        kind=ErrorKind.BROKEN_BUILD,
                    ) from None
            raise self._broken(f"it is {error}") from None
        if not os.access(self.executable, os.X_OK):
            raise BadInput(f"{self.binary} is not executable.", "Allow it with chmod +x, on a disk without noexec.")
        if loader and not os.access(loader, os.X_OK):
            raise self._broken(f"its loader {loader} is absent")
        return loader

    @cached_property
    def linked(self) -> dict[str, str]:
        """Every library that the executable needs, by the name that it asks for. Resolved afresh at each launch."""
        if self.loader is None:
            return {}
        traced = elf.libraries(self.loader, self.executable, self.env, WORKING_FOLDER)
        hint = "If the library lies elsewhere, set LD_LIBRARY_PATH in the profile's [env]."
        needs = f"{self.binary} needs {', '.join(traced.missing)}"
        if any(map(is_own_library, traced.missing)):
            raise BadInput(f"{needs}: not found.", hint, kind=ErrorKind.BROKEN_BUILD)
        if traced.missing:
            raise NotNow(f"{needs}, which is absent.", hint, kind=ErrorKind.ABSENT)
        if traced.complaint:
            raise self._broken(traced.complaint)
        return traced.found

    @cached_property
    def backends(self) -> dict[str, str]:
        """The back ends that ggml opens at run time, which no loader lists: path by file name."""
        core = next((path for name, path in self.linked.items() if name.startswith("libggml.")), self.executable)
        folders = [
            *self.cache.about("folders", [core], lambda: compiled_in_folders(core)),
            os.path.dirname(self.executable),
            WORKING_FOLDER,
        ]
        paths = [path for folder in folders for path in _backends_in(folder)]
        if extra := self.env.get("GGML_BACKEND_PATH"):
            paths.append(os.path.join(WORKING_FOLDER, extra))
        seen = {os.path.realpath(path) for path in self.linked.values()}
        found = {}
        for path in paths:
            if os.path.isfile(path) and os.path.realpath(path) not in seen:
                seen.add(os.path.realpath(path))
                name = os.path.basename(path)
                found[path if name in found else name] = path
        return found

    @cached_property
    def paths(self) -> list[tuple[str, str]]:
        """The role and real path of each file of the build."""
        own = [(name, path) for name, path in self.linked.items() if is_own_library(name)]
        named = sorted((library_role(name), path) for name, path in (*own, *self.backends.items()))
        return [(EXECUTABLE, self.executable), *((role, os.path.realpath(path)) for role, path in named)]

    def files(self, *, md5: bool = False) -> tuple[BuildFile, ...]:
        try:
            if md5:
                return tuple(f.model_copy(update={"md5": file_hash(f.path, self.cache, "md5")}) for f in self._hashed)
            return self._hashed
        except OSError as error:
            raise file_error("read", error.filename, error) from None

    @cached_property
    def _hashed(self) -> tuple[BuildFile, ...]:
        return tuple(
            BuildFile(role=role, path=path, size=os.path.getsize(path), sha256=file_hash(path, self.cache))
            for role, path in self.paths
        )

    @cached_property
    def system_libraries(self) -> dict[str, str]:
        """The real path of every other library in use, the back ends' too, by the name that is asked for."""
        libraries = {**self._facts["backend_libraries"], **self.linked}
        return {name: os.path.realpath(path) for name, path in libraries.items() if not is_own_library(name)}

    @property
    def engine(self) -> Engine:
        return ENGINES[self._facts["engine"]]

    @cached_property
    def table(self) -> FlagTable:
        table = self.engine.flag_table(
            FlagSpec(tuple(names), count, hint, env, opposite, tuple(choices))
            for names, count, hint, env, opposite, choices in self._facts["flags"]
        )
        if not (table.get("--ctx-size") and table.get("--port")):
            raise self._broken("its --help is not llama-server's")
        return table

    @property
    def version(self) -> str:
        return str(self._facts["version"])

    @property
    def system_config(self) -> Path | None:
        """The file of settings that this build would read, whatever it is told."""
        return self.engine.system_config if self._facts["reads_config"] else None

    def require_no_system_config(self) -> None:
        if self.system_config and (keys := applied_keys(self.system_config)):
            raise BadInput(
                f"{self.system_config} would change this launch: it sets {', '.join(keys)}.",
                "llama.cpp has no switch to ignore it. Move those settings into the profile's [args].",
                kind=ErrorKind.CONFIG,
            )

    @property
    def mtp_architectures(self) -> list[str] | None:
        """As the build spells them, such as glm4_moe for glm4moe; None where its files don't tell."""
        found = self._facts["mtp"]
        return None if found is None else list(found)

    @property
    def drops_long_prompts(self) -> bool:
        """Whether its prompt cache drops a conversation above the limit. Older builds always keep one."""
        return bool(self._facts["drops_long_prompts"])

    def ask(self, *arguments: str, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
        """Run the binary with flags that make it print and exit."""
        # llama-server parses its variables first, so a bad one would hide the answer.
        clean = {k: v for k, v in (self.env if env is None else env).items() if not k.startswith("LLAMA_")}
        log.debug("run %s", shlex.join([self.executable, *shown_arguments(arguments, BY_NAME)]))
        try:
            return subprocess.run(
                [self.executable, *arguments],
                env=clean,
                cwd=WORKING_FOLDER,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ANSWER_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            raise NotNow(f"{self.binary} {arguments[0]} did not answer.", "Check the GPU driver.") from None
        except OSError as error:
            raise self._broken(error.strerror or str(error)) from None

    def complaint_about(self, *words: str) -> str | None:
        """What the build has against these flags, and the files among them. `--help` ends it once all are parsed."""
        if words not in self._complaints:
            topic = f"values {hashlib.sha256(ascii(words).encode()).hexdigest()}"
            files = [word for word in words if os.path.isabs(word) and os.path.isfile(word)]
            self._complaints[words] = self.remember(
                topic,
                lambda: bad_argument(self.ask(*words, "--help").stderr),
                given=[file_hash(path, self.cache) for path in files if os.access(path, os.R_OK)],
            )
        return self._complaints[words]

    def remember(self, topic: str, find_out: Any, *, given: Any = None, fresh: bool = False) -> Any:
        """Cache something about this build for as long as its files stay the same."""
        paths = [path for _, path in self.paths]
        return self.cache.about(topic, paths, find_out, given=given, fresh=fresh)

    @cached_property
    def _facts(self) -> dict[str, Any]:
        self.files()
        return dict(self.remember("facts", self._find_facts, given=self.env.get("LD_LIBRARY_PATH")))

    def _find_facts(self) -> dict[str, Any]:
        answer = self.ask("--help")
        engine = engine_with_help(answer.stdout)
        # The fork's --help always ends with status 1.
        if answer.returncode and engine is not IK:
            last_line = (answer.stderr.strip().splitlines() or [f"status {answer.returncode}"])[-1]
            raise self._broken(f"--help fails: {last_line}")
        version = re.search(r"^version: (.*)", self.ask("--version").stderr, re.MULTILINE)
        code = [path for role, path in self.paths if not role.startswith("libggml")]
        backend_libraries: dict[str, str] = {}
        for path in self.backends.values() if self.loader else ():
            backend_libraries |= elf.libraries(str(self.loader), path, self.env, WORKING_FOLDER).found
        return {
            "engine": engine.name,
            "flags": [spec[:_HELP_FIELDS] for spec in engine.read_flags(self, answer.stdout)],
            "version": version[1] if version else "",
            "mtp": engine.mtp_architectures(code),
            "reads_config": any(search(path, re.compile(rb"using config file")) for path in code),
            "drops_long_prompts": any(search(path, re.compile(rb"exceeds cache size limit")) for path in code),
            "backend_libraries": backend_libraries,
        }

    def _broken(self, why: str) -> BadInput:
        return BadInput(
            f"{self.binary} is not a working llama-server: {why}.",
            "Rebuild it, or correct `binary` in the profile.",
            kind=ErrorKind.BROKEN_BUILD,
        )


def compiled_in_folders(path: str) -> list[str]:
    """GGML_BACKEND_DIR is one of the absolute paths among the library's strings; listing the others is harmless."""
    strings = {found.decode() for found in search(path, re.compile(rb"\0(/[ -~]{3,300})(?=\0)"))}
    return sorted(text for text in strings if not text.startswith(("/proc", "/sys", "/dev")))[:200]


def _backends_in(folder: str) -> list[str]:
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names if re.fullmatch(r"libggml-(?!base\.).+\.so", name)]

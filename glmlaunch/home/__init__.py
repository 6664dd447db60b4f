"""The home: profiles, measurements, saved choices and pinned builds, as plain files."""

import hashlib
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from glmlaunch.core.profile import NAME, Profile, match_name
from glmlaunch.core.selection import Selection
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, ErrorKind, did_you_mean
from glmlaunch.home import upgrade
from glmlaunch.home.records import Records
from glmlaunch.host.cache import Cache, cache_folder, xdg_folder
from glmlaunch.host.files import create_file, file_error, file_errors, listing, replace_file

_LARGEST_PROFILE_BYTES = 2**20


class Home:
    """The folder of an operator's profiles and measurements.

    It is `path`, else `GLMLAUNCH_HOME`, else `$XDG_CONFIG_HOME/glmlaunch`. `environ` stands in for `os.environ`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, environ: Mapping[str, str] | None = None) -> None:
        self.environ = dict(os.environ if environ is None else environ)
        self.default_path = Path(
            self.environ.get("GLMLAUNCH_HOME") or xdg_folder(self.environ, "XDG_CONFIG_HOME", ".config") / "glmlaunch"
        )
        self.path = Path(os.path.abspath(os.path.expanduser(path or self.default_path)))
        self.cache = Cache(cache_folder(self.environ))

    @property
    def salt(self) -> str:
        """For the digests in its records. It needs to differ between homes, and not to be secret."""
        return hashlib.sha256(os.fsencode(f"{os.uname().nodename} {self.path}")).hexdigest()[:16]

    def with_environment(self, environ: Mapping[str, str]) -> "Home":
        """This home under other variables, with this user's cache and way to name it."""
        seen = Home(self.path, environ)
        seen.cache, seen.default_path = self.cache, self.default_path
        return seen

    def command_line(self, *words: object) -> str:
        """A glmlaunch command for this home, ready to paste."""
        typed = [str(word) for word in words]
        if self.path != Path(os.path.abspath(self.default_path)):
            at = typed.index("--") if "--" in typed else len(typed)
            typed[at:at] = ["--home", str(self.path)]
        return shlex.join(["glmlaunch", *typed])

    def profile_names(self) -> list[str]:
        names = listing(self.path / "profiles")
        return sorted(name[:-5] for name in names if name.endswith(".toml") and NAME.fullmatch(name[:-5]))

    def profile_name(self, typed: str | None = None) -> str:
        """The profile that `typed` names, or the only one."""
        names = self.profile_names()
        if not names:
            asked = f"There is no profile '{typed}': " if typed else ""
            raise BadInput(
                f"{asked}{self.path} has no profiles.",
                f"Start from a model's file: {self.command_line('up', 'MODEL')}\n"
                f"Or pass --home, or write one: {self.command_line('init', 'NAME', '--binary', 'B', '--model', 'M')}",
                kind=ErrorKind.NO_PROFILE,
            )
        if typed is None and len(names) > 1:
            raise BadInput(
                f"{self.path} has several profiles.", f"Name one: {', '.join(names)}.", kind=ErrorKind.NO_PROFILE
            )
        if name := names[0] if typed is None else match_name(typed, names):
            return name
        raise BadInput(
            f"There is no profile '{typed}' in {self.path}.",
            f"{did_you_mean(typed or '', names)}Profiles: {', '.join(names)}.",
            kind=ErrorKind.NO_PROFILE,
        )

    def profile_path(self, name: str) -> Path:
        if not NAME.fullmatch(name):
            raise BadInput(f"'{name}' can't name a profile.", "Use letters, digits, '.', '_' and '-'.")
        return self.path / "profiles" / f"{name}.toml"

    def profile(self, name: str | None = None) -> Profile:
        path = self.profile_path(self.profile_name(name))
        with file_errors("read", path):
            if path.stat().st_size > _LARGEST_PROFILE_BYTES or not path.is_file():
                raise BadInput(
                    f"{path} is not a profile: it is not a regular file, or is larger than 1 MiB.", "Move it away."
                )
            return Profile.from_toml(path.read_bytes(), path, self.path, self.environ, BY_NAME)

    def require_no_profile(self, name: str) -> Path:
        """The path of a profile that is yet to be written."""
        if os.path.lexists(path := self.profile_path(name)):
            raise BadInput(
                f"{path} exists, and glmlaunch never rewrites a profile.", "Choose another name.", kind=ErrorKind.EXISTS
            )
        return path

    def create_profile(self, name: str, text: str) -> Path:
        path = self.profile_path(name)
        try:
            create_file(path, text.encode())
        except OSError as error:
            self.require_no_profile(name)
            raise file_error("write", path, error) from None
        return path

    def records(self, profile: str) -> Records:
        return Records(self.path / "measurements" / profile, self.cache, self.salt)

    def selection_path(self, profile: str) -> Path:
        return self.path / "selected" / f"{profile}.toml"

    def selection(self, profile: str) -> Selection:
        path = self.selection_path(profile)
        try:
            return upgrade.selection(Selection.from_toml(path.read_bytes(), path), path)
        except FileNotFoundError:
            return Selection.model_construct()
        except OSError as error:
            raise file_error("read", path, error) from None

    def save_selection(self, profile: str, selection: Selection) -> None:
        path = self.selection_path(profile)
        with file_errors("write", path):
            replace_file(path, selection.to_toml().encode())

    def pinned_binary(self, build: str) -> Path:
        return self.path / "builds" / build / "bin" / "llama-server"

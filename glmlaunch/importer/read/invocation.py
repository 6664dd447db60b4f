"""A command as its launcher would start it, before llama-server's own rules apply."""

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from glmlaunch.importer.read.found import Place


class Mount(NamedTuple):
    """A folder mounted into a container.

    `source` is None for a named volume, whose folder only the container engine knows. A copy that the
    build made hides nothing else in its folder.
    """

    source: str | None
    target: str
    is_copy: bool = False


class Published(NamedTuple):
    address: str
    host_port: str
    container_port: str


@dataclass(frozen=True)
class Container:
    image: str
    mounts: tuple[Mount, ...] = ()
    ports: tuple[Published, ...] = ()
    host_network: bool = False
    # The NVIDIA GPUs that it is given, where it says.
    gpus: tuple[str, ...] = ()

    def host_path(self, path: str) -> str | None:
        path = posixpath.normpath(path)
        for source, target, is_copy in sorted(self.mounts, key=lambda mount: -len(mount.target)):
            target = posixpath.normpath(target)
            if path == target or path.startswith(target.rstrip("/") + "/"):
                outside = source and os.path.normpath(os.path.join(source, posixpath.relpath(path, target)))
                if not is_copy or os.path.exists(outside or ""):
                    return outside
        return None


@dataclass(frozen=True)
class Invocation:
    """A command as it would be started.

    `words` starts with the program, which is empty where an image or a router supplies it.
    Any text here may hold secrets and unknown values. Two are equal when they would start the same thing.
    """

    words: tuple[str, ...] = field(repr=False)
    place: Place = field(compare=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    folder: str | None = None
    wrapper: tuple[str, ...] = ()
    container: Container | None = None
    name: str | None = None
    is_running: bool = False


def located(path: str, folder: str | None) -> str:
    """`path` as seen from `folder`. A path that starts with an unknown value may be absolute, so it stays."""
    if folder is None or not path or path.startswith("/") or ord(path[0]) > 0xEFFFF:
        return path
    return os.path.normpath(os.path.join(folder, path))

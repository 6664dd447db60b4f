"""Find the file that `-hf REPO[:TAG]` means among llama.cpp's downloads."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

CACHE_VARIABLES = ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")
_HUB_FOLDERS = ("", "", "", "hub", "huggingface/hub", ".cache/huggingface/hub")
_FLAT_FOLDERS = {"LLAMA_CACHE": "", "XDG_CACHE_HOME": "llama.cpp", "HOME": ".cache/llama.cpp"}
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
_NOT_THE_MODEL = re.compile(r"mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-|-(?!00001)\d{5}-of-\d{5}\.gguf")


class HubReference(NamedTuple):
    """A model that `-hf` names. `cache_env` holds the launch's own variables that move the cache."""

    repo: str
    tag: str | None = None
    file: str | None = None
    cache_env: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo


def find_in_cache(reference: HubReference, environ: Mapping[str, str]) -> Path | None:
    """The model's file, or its first shard; None when it has not been downloaded."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", reference.repo):
        return None
    env = {**environ, **dict(reference.cache_env)}
    hub = _first_folder(env, dict(zip(CACHE_VARIABLES, _HUB_FOLDERS, strict=True)))
    flat = _first_folder(env, _FLAT_FOLDERS)
    try:
        found = _pick(dict(_snapshot_files(hub, reference.repo)), reference) if hub else None
        return found or (_in_flat_cache(flat, reference) if flat else None)
    except (OSError, ValueError):
        return None


def _first_folder(env: Mapping[str, str], folders: Mapping[str, str]) -> Path | None:
    return next((Path(env[name], below) for name, below in folders.items() if env.get(name)), None)


def _snapshot_files(cache: Path, repo: str) -> Iterator[tuple[str, Path]]:
    folder = cache / f"models--{repo.replace('/', '--')}"
    refs = sorted(filter(Path.is_file, folder.glob("refs/*")), key=lambda ref: (ref.name != "main", ref.name))
    if refs:
        snapshot = folder / "snapshots" / refs[0].read_text().strip()
        yield from ((str(path.relative_to(snapshot)), path) for path in snapshot.rglob("*.gguf") if path.exists())


def _in_flat_cache(cache: Path, reference: HubReference) -> Path | None:
    """Older builds joined repository and file with `_`, and kept each tag's file name in a manifest."""
    prefix = reference.repo.replace("/", "_") + "_"
    files = {path.name.removeprefix(prefix): path for path in cache.glob(f"{prefix}*.gguf")}
    name = reference.file
    manifest = cache / f"manifest={reference.repo.replace('/', '=')}={reference.tag or 'latest'}.json"
    if not name and manifest.is_file():
        match json.loads(manifest.read_text()):
            case {"ggufFile": {"rfilename": str(listed)}}:
                name = listed
    return _pick(files, reference._replace(file=name and name.replace("/", "_")))


def _pick(files: Mapping[str, Path], reference: HubReference) -> Path | None:
    if reference.file:
        return files.get(reference.file)
    models = sorted(name for name in files if not _NOT_THE_MODEL.search(os.path.basename(name)))
    for tag in (reference.tag,) if reference.tag else _DEFAULT_TAGS:
        # A whole token, so that F16 does not find BF16.
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(tag)}[.-]", name, re.IGNORECASE):
                return files[name]
    return files[models[0]] if models and not reference.tag else None

"""A model by name: which files `ORG/REPO[:QUANT]` means by llama.cpp's rules, and where this machine has them."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from glmlaunch.errors import BadInput
from glmlaunch.models.weights import model_name, shard_names

CACHE_VARIABLES = ("LLAMA_CACHE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME", "HOME")
_HUB_FOLDERS = ("", "", "", "hub", "huggingface/hub", ".cache/huggingface/hub")
_FLAT_FOLDERS = {"LLAMA_CACHE": "", "XDG_CACHE_HOME": "llama.cpp", "HOME": ".cache/llama.cpp"}
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# What a file has in its name if it goes with a model: a projector, and the head of each draft type.
PROJECTOR = "mmproj"
HEADS = {
    "mtp": "mtp-", "draft-eagle3": "eagle3-", "draft-dspark": "dspark-",
    **dict.fromkeys(("draft-dflash", "draft-dflash2", "draft-lilicorr"), "dflash-"),
}  # fmt: skip
_NOT_THE_MODEL = re.compile("|".join([PROJECTOR, *HEADS.values(), "imatrix", r"-(?!00001)\d{5}-of-\d{5}\.gguf"]))
_REPO = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_NAME = re.compile(rf"(?:(?:https://)?(?:huggingface|hf)\.co/)?({_REPO.pattern})/?(?::([\w.-]+))?", re.ASCII)
_ADDRESS = re.compile(r"(https?|hf)://|(huggingface|hf)\.co/")


class HubReference(NamedTuple):
    """A model on Hugging Face. `cache_env` holds a launch's own variables that move the cache.

    Only a pasted address gives a `subfolder`, or a `revision` other than the main branch.
    """

    repo: str
    tag: str | None = None
    file: str | None = None
    cache_env: tuple[tuple[str, str], ...] = ()
    subfolder: str = ""
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}:{self.tag}" if self.tag else self.repo

    @staticmethod
    def parse(typed: str, environ: Mapping[str, str]) -> "HubReference | None":
        """None for a path: what exists here, or is named like a GGUF file and is no address."""
        if os.path.lexists(typed):
            return None
        if (found := _NAME.fullmatch(typed)) and not typed.lower().endswith(".gguf"):
            return HubReference(found[1], found[2])
        return _from_address(typed, environ) if _ADDRESS.match(typed) else None

    def pick(self, names: Collection[str]) -> str | None:
        """The model among a repository's files; of a split one, the first shard."""
        if self.file:
            return self.file if self.file in names else None
        models = [name for name in model_files(names) if name.startswith(self.subfolder)]
        for tag in (self.tag,) if self.tag else _DEFAULT_TAGS:
            # A whole token, so that F16 does not find BF16.
            for name in models:
                if re.search(rf"(^|[-./]){re.escape(tag)}[.-]", name, re.IGNORECASE):
                    return name
        return models[0] if models and not self.tag else None

    def without_guess(self) -> "HubReference":
        """What a cache can answer alone. Any other quant is the default only if the repository lacks this one."""
        return self if self.tag or self.file or self.subfolder else self._replace(tag=_DEFAULT_TAGS[0])

    def may_mean(self, path: Path, environ: Mapping[str, str]) -> bool:
        """Whether this names only a repository, and `path` is one of its files in the cache."""
        return self == HubReference(self.repo) and path.is_relative_to(self.folder(environ)) and path.exists()

    def sidecar(self, names: Collection[str], model: str, mark: str) -> str | None:
        """The file with `mark` in its path that goes with `model`: the nearest by folder, name, tag and bits."""

        def distance(name: str) -> tuple[int, int, bool, int]:
            has_tag = mark != PROJECTOR and f"-{self.tag}.".upper() in name.upper()
            return (
                -name.count("/"),
                -len(_name_words(name) & _name_words(model)),
                not has_tag,
                abs(_bits(name) - _bits(model)),
            )

        marked = (name for name in sorted(names) if mark in f"/{name}" and name.endswith(".gguf") and name != model)
        return min((name for name in marked if Path(name).parent in Path(model).parents), key=distance, default=None)

    def cache(self, environ: Mapping[str, str]) -> Path:
        """The folder that llama.cpp and Hugging Face's own tools share."""
        folders = dict(zip(CACHE_VARIABLES, _HUB_FOLDERS, strict=True))
        return (_first_folder({**environ, **dict(self.cache_env)}, folders) or Path.home() / folders["HOME"]).absolute()

    def folder(self, environ: Mapping[str, str]) -> Path:
        return self.cache(environ) / f"models--{self.repo.replace('/', '--')}"


def mirror(environ: Mapping[str, str]) -> str | None:
    """The hub that is asked in place of Hugging Face, in llama.cpp's order of the two variables."""
    return (environ.get("MODEL_ENDPOINT") or environ.get("HF_ENDPOINT", "")).strip().rstrip("/") or None


def _from_address(address: str, environ: Mapping[str, str]) -> HubReference:
    from huggingface_hub.utils import parse_hf_uri  # type: ignore[attr-defined]

    try:
        uri = parse_hf_uri(address, endpoint=mirror(environ))
    except ValueError:
        uri = None
    if uri is None or uri.type != "model":
        raise BadInput(
            "This is not the address of a model's repository, folder or file on Hugging Face.",
            "Give ORG/REPO[:QUANT] instead. For a mirror's address, set MODEL_ENDPOINT to that mirror.",
        )
    # A click on a quant in the repository's page puts its file into the query.
    path = parse_qs(urlsplit(address).query).get("show_file_info", [uri.path_in_repo])[0]
    reference = HubReference(uri.id, revision=None if uri.revision == "main" else uri.revision)
    if path.endswith(".gguf"):
        return reference._replace(file=shard_names(path)[0])
    return reference._replace(subfolder=path and f"{path}/")


def model_files(names: Collection[str]) -> list[str]:
    """One name for each model, without projectors, draft heads and later shards."""
    return sorted(name for name in names if name.endswith(".gguf") and not _NOT_THE_MODEL.search(Path(name).name))


def quant_of(name: str) -> str:
    """Q4_K_M for air-q4_k_m.gguf."""
    return re.split(r"[-.]", model_name(name))[-1].upper()


def _name_words(name: str) -> set[str]:
    """Without the quant."""
    return set(re.split(r"[-.]", model_name(name).lower())[:-1])


def _bits(name: str) -> int:
    digits = re.search(r"[0-9]+", quant_of(name))
    return int(digits[0]) if digits else 0


def snapshot_of(model: Path) -> Path | None:
    """The folder of its commit. The cache of older builds has none."""
    return next((folder for folder in model.parents if folder.parent.name == "snapshots"), None)


def cached_sidecar(reference: HubReference, model: Path, mark: str) -> Path | None:
    """`model` is in the cache."""
    if snapshot := snapshot_of(model):
        folder, files = snapshot, _files_of(snapshot)
    else:
        folder = model.parent
        files = {path.name: path for path in folder.glob(f"{_flat_prefix(reference)}*.gguf")}
    name = reference.sidecar(files, str(model.relative_to(folder)), mark)
    return files[name] if name else None


def find_in_cache(reference: HubReference, environ: Mapping[str, str]) -> Path | None:
    """The model's file, or its first shard; None unless all of it has been downloaded."""
    if not _REPO.fullmatch(reference.repo):
        return None
    flat = _first_folder({**environ, **dict(reference.cache_env)}, _FLAT_FOLDERS)
    try:
        for snapshot in _snapshots(reference.folder(environ), reference.revision):
            if found := _whole(_files_of(snapshot), reference):
                return found
        return _in_flat_cache(flat, reference) if flat and not reference.revision else None
    except (OSError, ValueError):
        return None


def _first_folder(env: Mapping[str, str], folders: Mapping[str, str]) -> Path | None:
    return next((Path(env[name], below).expanduser() for name, below in folders.items() if env.get(name)), None)


def _snapshots(folder: Path, revision: str | None) -> Iterator[Path]:
    """The main branch's first. A later download of another quant moves that branch, so the older ones count too."""
    if (branch := folder / "refs" / (revision or "main")).is_file():
        yield folder / "snapshots" / branch.read_text().strip()
    if revision:
        yield folder / "snapshots" / revision
    else:
        yield from sorted(folder.glob("snapshots/*"), key=os.path.getmtime, reverse=True)


def _files_of(snapshot: Path) -> dict[str, Path]:
    return {str(path.relative_to(snapshot)): path for path in snapshot.rglob("*.gguf") if path.exists()}


def _flat_prefix(reference: HubReference) -> str:
    return reference.repo.replace("/", "_") + "_"


def _in_flat_cache(cache: Path, reference: HubReference) -> Path | None:
    """Older builds joined repository and file with `_`, and kept each tag's file name in a manifest."""
    prefix = _flat_prefix(reference)
    files = {path.name.removeprefix(prefix): path for path in cache.glob(f"{prefix}*.gguf")}
    name = reference.file
    manifest = cache / f"manifest={reference.repo.replace('/', '=')}={reference.tag or 'latest'}.json"
    if not name and manifest.is_file():
        match json.loads(manifest.read_text()):
            case {"ggufFile": {"rfilename": str(listed)}}:
                name = listed
    return _whole(files, reference._replace(file=name and name.replace("/", "_")))


def _whole(files: Mapping[str, Path], reference: HubReference) -> Path | None:
    name = reference.pick(files)
    return files[name] if name and all(shard in files for shard in shard_names(name)) else None

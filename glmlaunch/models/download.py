"""Turn what was typed as a model into a file on this machine, downloading it from Hugging Face if need be."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from glmlaunch.core.secrets import scrubbed, without
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow, did_you_mean
from glmlaunch.host.files import file_error
from glmlaunch.models.hub import HubReference, find_in_cache, model_files, quant_of
from glmlaunch.models.weights import shard_names
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import counted, mib

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_LIST_TIMEOUT_S = 30
_AGAIN = "Run the command again: it goes on where it stopped."


def local_model(typed: str, environ: Mapping[str, str], progress: Progress = SILENT) -> str:
    """An absolute path for a path, which need not exist, or for `ORG/REPO[:QUANT]`."""
    reference = HubReference.parse(typed)
    if reference is None:
        return os.path.abspath(os.path.expanduser(typed))
    if found := find_in_cache(reference, environ):
        progress.note(f"{reference} is in the cache: {found}")
        return str(found)
    return str(download(reference, environ, progress))


class _File(NamedTuple):
    """A file of a repository. The cache keeps it as `blob`, named by its hash."""

    name: str
    size: int
    blob: Path
    sha256: str | None

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.incomplete")

    @property
    def bytes_left(self) -> int:
        if self.blob.exists():
            return 0
        return max(self.size - self.partial.stat().st_size, 0) if self.partial.exists() else self.size


def download(
    reference: HubReference, environ: Mapping[str, str], progress: Progress = SILENT, sidecars: Iterable[str] = ()
) -> Path:
    """Fetch every shard into the cache, and a file for each mark in `sidecars`. Returns the first shard."""
    from huggingface_hub import HfApi, get_token

    api = HfApi(endpoint=environ.get("HF_ENDPOINT"), token=environ.get("HF_TOKEN", "").strip() or None)
    cache = reference.cache(environ)
    with _hub_errors(reference, cache, str(api.token or get_token() or "")):
        files = _wanted(api, reference, environ, sidecars)
        left = sum(file.bytes_left for file in files)
        _require_space(reference, left, files[0].blob.parent)
        progress.note(f"Downloading {files[0].name} to {cache}: {mib(left / 2**20)} in {counted(len(files), 'file')}.")
        meter = _Meter(progress, sum(file.size for file in files), left)
        paths = []
        for file in files:
            meter.start(f"Downloading {Path(file.name).name}")
            _fetch_blob(api, reference.repo, file, meter)
            # It finds the blob and links it. A file too large for plain HTTP it fetches itself, through Xet.
            paths.append(api.hf_hub_download(reference.repo, file.name, cache_dir=cache))
    return Path(paths[0])


def _wanted(api: HfApi, reference: HubReference, environ: Mapping[str, str], sidecars: Iterable[str]) -> list[_File]:
    info = api.model_info(reference.repo, files_metadata=True, timeout=_LIST_TIMEOUT_S)
    files = {}
    for entry in info.siblings or ():
        sha256 = entry.lfs.sha256 if entry.lfs else None
        if re.fullmatch(r"[0-9a-f]+", blob := sha256 or entry.blob_id or ""):
            path = reference.folder(environ) / "blobs" / blob
            files[entry.rfilename] = _File(entry.rfilename, entry.size or 0, path, sha256)
    first = reference.pick(files)
    if first is None:
        raise _no_such_model(reference, model_files(files))
    names = shard_names(first)
    if missing := [name for name in names if name not in files]:
        raise BadInput(f"{reference.repo} lacks the shard {missing[0]}.", "Choose another quant or repository.")
    names += filter(None, (reference.sidecar(files, first, mark) for mark in sidecars))
    return [files[name] for name in names]


def _no_such_model(reference: HubReference, models: list[str]) -> BadInput:
    if not models:
        hint = "Name a repository of GGUF files; such names often end in -GGUF."
        return BadInput(f"{reference.repo} has no GGUF model.", hint, kind=ErrorKind.NEEDS_MODEL)
    tags = sorted(set(map(quant_of, models)))
    return BadInput(
        f"{reference.repo} has no {reference.file or reference.tag}.",
        f"{did_you_mean(reference.tag or '', tags)}It has {', '.join(tags)}.",
        kind=ErrorKind.NEEDS_MODEL,
    )


def _require_space(reference: HubReference, needed: int, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise NotNow(
            f"{reference} needs {mib(needed / 2**20)}, and {folder.parents[1]} has {mib(free / 2**20)} free.",
            "Free some space, or set HF_HUB_CACHE to a folder on a larger disk.",
            kind=ErrorKind.DISK_FULL,
        )


class _Meter:
    """How far the download of all files has come."""

    def __init__(self, progress: Progress, total: int, left: int) -> None:
        self.progress = progress
        self._total, self._left, self._fetched = max(total, 1), left, 0
        self._label, self._started_at = "", time.monotonic()

    def start(self, label: str) -> None:
        self._label = label
        self.add(0)

    def add(self, count: int) -> None:
        self._fetched += count
        left = max(self._left - self._fetched, 0)
        eta_s = (time.monotonic() - self._started_at) * left / self._fetched if self._fetched else None
        self.progress.update(self._label, 1 - left / self._total, eta_s)


class _MeteredFile(io.BufferedRandom):
    """A file that is appended to, and that tells a meter so."""

    def __init__(self, path: Path, meter: _Meter) -> None:
        super().__init__(io.FileIO(path, "a+"))
        self._meter = meter

    def write(self, data: Any) -> int:
        count = super().write(data)
        self._meter.add(count)
        return count


def _fetch_blob(api: HfApi, repo: str, file: _File, meter: _Meter) -> None:
    """`hf_hub_download` deletes what it has fetched when it is interrupted, so the partial file is kept here."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    if file.blob.exists() or file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    with _MeteredFile(file.partial, meter) as partial:
        try:
            fcntl.flock(partial, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NotNow(f"Another process is downloading {file.name}.", "Wait for it.", kind=ErrorKind.BUSY) from None
        if (have := partial.seek(0, os.SEEK_END)) < file.size:
            url = hf_hub_url(repo, file.name, endpoint=api.endpoint)
            http_get(url, partial, resume_size=have, headers=build_hf_headers(token=api.token), expected_size=file.size)
        meter.start(f"Checking {Path(file.name).name}")
        partial.seek(0)
        if file.sha256 and hashlib.file_digest(partial, "sha256").hexdigest() != file.sha256:
            file.partial.unlink()
            message = f"{file.name} arrived damaged: its SHA-256 is not the repository's."
            raise NotNow(message, "Run the command again.", kind=ErrorKind.DOWNLOAD)
        os.fsync(partial.fileno())
        file.partial.rename(file.blob)


@contextlib.contextmanager
def _hub_errors(reference: HubReference, cache: Path, token: str) -> Iterator[None]:
    """The library's errors as refusals, and none of its own progress bars. An error can quote the token."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars("huggingface_hub.http_get")
    login = "set HF_TOKEN, or run `hf auth login`"
    try:
        yield
    except GlmlaunchError:
        raise
    except errors.GatedRepoError:
        hint = f"Accept its terms on its page, then {login}."
        raise BadInput(f"{reference.repo} is gated.", hint, kind=ErrorKind.DENIED) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise BadInput(
            f"{reference.repo} is neither a file here nor a repository on Hugging Face.",
            f"Check the name. For a private repository, {login}.",
            kind=ErrorKind.ABSENT,
        ) from None
    except errors.OfflineModeIsEnabled:
        message = f"{reference} is not in {cache}, and HF_HUB_OFFLINE forbids a download."
        raise BadInput(message, "Unset it, or name a GGUF file with --model.", kind=ErrorKind.NEEDS_MODEL) from None
    # Which HTTP library's errors these are depends on huggingface_hub's version.
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise file_error("write to", cache, error) from None
        why = scrubbed(without(token.split(), str(error)).strip().partition("\n")[0]) or type(error).__name__
        raise NotNow(f"Can't download {reference}: {why.rstrip('.')}.", _AGAIN, kind=ErrorKind.DOWNLOAD) from None

"""Get a model from Hugging Face into the cache, unless it is there already."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from glmlaunch.core.secrets import scrubbed, without
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow, did_you_mean
from glmlaunch.host.files import file_error
from glmlaunch.models.hub import HubReference, cached_sidecar, find_in_cache, mirror, model_files, quant_of, snapshot_of
from glmlaunch.models.weights import model_name, shard_names
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import counted, mib

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_T = TypeVar("_T")
_LIST_TIMEOUT_S = 30
_AGAIN = "Run the command again: it goes on where it stopped."
# The hub refuses to send a very large file in one answer, but sends any range of it.
_PIECE_BYTES = 2**30
_BUSY_STATUSES = (429, 500, 502, 503, 504)
# Where the hub does not say how long to wait, each wait is twice the last, up to the first of these.
_LONGEST_WAIT_S, _PATIENCE_S = 60, 600


class _File(NamedTuple):
    """A file of a repository. The cache keeps it as `blob`, named by its hash."""

    name: str
    url: str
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


def local_copy(
    reference: HubReference, environ: Mapping[str, str], progress: Progress = SILENT, sidecars: Collection[str] = ()
) -> Path:
    """The model's first shard in the cache. It also fetches a file for each mark in `sidecars`, if there is one."""
    found = find_in_cache(reference.without_guess(), environ)
    if found is None:
        try:
            commit, names = _listing(reference, environ, progress)
        except GlmlaunchError:
            if not (found := find_in_cache(reference, environ)):
                raise
            progress.note("Hugging Face could not be asked for the default quant, so the one in the cache is used.")
            return found
        first, wanted = _wanted(names, reference, sidecars)
        if not (found := find_in_cache(reference._replace(file=first), environ)):
            return _download(reference, commit, wanted, environ, progress) / first
    if lacking := [mark for mark in sidecars if not cached_sidecar(reference, found, mark)]:
        _add_sidecars(reference, found, lacking, environ, progress)
    return found


def _add_sidecars(
    reference: HubReference, model: Path, marks: list[str], environ: Mapping[str, str], progress: Progress
) -> None:
    """For a model that was downloaded alone, from its own commit. It can run without them."""
    if (snapshot := snapshot_of(model)) is None:
        return
    reference = reference._replace(revision=snapshot.name)
    try:
        commit, names = _listing(reference, environ, progress)
        found = (reference.sidecar(names, str(model.relative_to(snapshot)), mark) for mark in marks)
        if wanted := [name for name in found if name]:
            _download(reference, commit, wanted, environ, progress)
    except GlmlaunchError:
        progress.note("The model is in the cache. Any projector or MTP file that goes with it could not be fetched.")


def _listing(reference: HubReference, environ: Mapping[str, str], progress: Progress) -> tuple[str, list[str]]:
    """The commit that the reference means now, and its files."""
    with _hub(reference, environ) as api:
        ask = partial(api.model_info, reference.repo, revision=reference.revision, timeout=_LIST_TIMEOUT_S)
        listing = _patiently(ask, progress)
    return str(listing.sha), [entry.rfilename for entry in listing.siblings or ()]


def _download(
    reference: HubReference, commit: str, names: list[str], environ: Mapping[str, str], progress: Progress
) -> Path:
    """Every request names the commit, since a branch can move during a download. Returns the snapshot's folder."""
    cache, folder = reference.cache(environ), reference.folder(environ)
    with _hub(reference, environ) as api:
        files = [_patiently(partial(_described, api, reference.repo, commit, name, folder), progress) for name in names]
        for part in sorted({*folder.glob("blobs/*.incomplete")} - {file.partial for file in files}):
            size = mib(part.stat().st_size / 2**20)
            progress.warn(
                f"{part} ({size}) is left from a download of another file or an older version. You can delete it."
            )
        left = sum(file.bytes_left for file in files)
        _require_space(reference, left, folder / "blobs")
        amount = f"{mib(left / 2**20)} in {counted(len(files), 'file')}"
        progress.note(f"Downloading {model_name(files[-1].name)} to {cache}: {amount}.")
        meter = _Meter(progress, sum(file.size for file in files), left)
        for file in files:
            meter.start(f"Downloading {Path(file.name).name}")
            if not file.blob.exists():
                _fetch_blob(api, file, meter)
            # It finds the blob, and only links it into the snapshot.
            _patiently(
                partial(api.hf_hub_download, reference.repo, file.name, revision=commit, cache_dir=cache), progress
            )
        if reference.revision != commit:
            # The library records a branch only when it is asked for one, and llama.cpp finds the snapshot through it.
            branch = folder / "refs" / (reference.revision or "main")
            branch.parent.mkdir(parents=True, exist_ok=True)
            branch.write_text(commit)
    return folder / "snapshots" / commit


def _described(api: HfApi, repo: str, commit: str, name: str, folder: Path) -> _File:
    """From the file's own headers, since a mirror's listing can lack sizes and hashes."""
    from huggingface_hub import hf_hub_url

    url = hf_hub_url(repo, name, revision=commit, endpoint=api.endpoint)
    found = api.get_hf_file_metadata(url=url, timeout=_LIST_TIMEOUT_S)
    if found.size is None or not re.fullmatch(r"[0-9a-f]+", blob := found.etag or ""):
        hint = "Use another mirror, or download it yourself and name the file."
        raise BadInput(f"The hub gives no size or no hash for {name}.", hint, kind=ErrorKind.DOWNLOAD)
    # A small file has git's own, shorter hash.
    return _File(name, url, found.size, folder / "blobs" / blob, blob if len(blob) == 64 else None)


def _patiently(request: Callable[[], _T], progress: Progress) -> _T:
    """Wait while the hub says that it is busy. The library does so only for a 429 during a transfer."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils._http import parse_ratelimit_headers

    usual_s, waited_s = 1, 0
    while True:
        try:
            return request()
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            answer = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
            if not isinstance(answer, HfHubHTTPError) or waited_s >= _PATIENCE_S:
                raise
            status, headers = answer.response.status_code, answer.response.headers
            if status not in _BUSY_STATUSES:
                raise
        told, quota = headers.get("Retry-After", ""), parse_ratelimit_headers(headers)
        wait_s = int(told) if told.isdecimal() else quota.reset_in_seconds if quota and not quota.remaining else usual_s
        progress.note(f"The hub is busy (HTTP {status}). The next try is in {wait_s} s.")
        time.sleep(wait_s)
        usual_s, waited_s = min(2 * usual_s, _LONGEST_WAIT_S), waited_s + max(wait_s, 1)


def _wanted(files: list[str], reference: HubReference, sidecars: Collection[str]) -> tuple[str, list[str]]:
    """The model's name, and all to fetch. Its own files come last, so a whole model means a finished download."""
    first = reference.pick(files)
    if first is None:
        raise _no_such_model(reference, model_files(files))
    names = [*filter(None, (reference.sidecar(files, first, mark) for mark in sidecars)), *shard_names(first)]
    if missing := [name for name in names if name not in files]:
        raise BadInput(f"{reference.repo} lacks the shard {missing[0]}.", "Choose another quant or repository.")
    return first, names


def _no_such_model(reference: HubReference, models: list[str]) -> BadInput:
    if not models:
        hint = "Name a repository of GGUF files; such names often end in -GGUF."
        return BadInput(f"{reference.repo} has no GGUF model.", hint, kind=ErrorKind.NEEDS_MODEL)
    tags = sorted(set(map(quant_of, models)))
    return BadInput(
        f"{reference.repo} has no {reference.file or reference.tag or f'model in {reference.subfolder}'}.",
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


def _fetch_blob(api: HfApi, file: _File, meter: _Meter) -> None:
    """`hf_hub_download` deletes what it has fetched when it is interrupted, so the partial file is kept here."""
    from huggingface_hub import constants
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    def fetch_more() -> None:
        have, end, headers = kept.tell(), file.size, build_hf_headers(token=api.token)
        if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE:
            end = min(have + _PIECE_BYTES, end)
            # The library moves the start of this range to `resume_size`.
            headers["Range"] = f"bytes=0-{end - 1}"
        http_get(file.url, kept, resume_size=have, headers=headers, expected_size=end)

    with _MeteredFile(file.partial, meter) as kept:
        try:
            fcntl.flock(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NotNow(f"Another process is downloading {file.name}.", "Wait for it.", kind=ErrorKind.BUSY) from None
        while kept.seek(0, os.SEEK_END) < file.size:
            _patiently(fetch_more, meter.progress)
        meter.start(f"Checking {Path(file.name).name}")
        kept.seek(0)
        if file.sha256 and hashlib.file_digest(kept, "sha256").hexdigest() != file.sha256:
            file.partial.unlink()
            message = f"{file.name} arrived damaged: its SHA-256 differs from the one in the repository."
            raise NotNow(message, "Run the command again.", kind=ErrorKind.DOWNLOAD)
        os.fsync(kept.fileno())
        file.partial.rename(file.blob)


@contextlib.contextmanager
def _hub(reference: HubReference, environ: Mapping[str, str]) -> Iterator[HfApi]:
    """The library's client, with its errors as refusals and without its progress bars. An error can quote the token."""
    from huggingface_hub import HfApi, errors, get_token
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars("huggingface_hub.http_get")
    api = HfApi(endpoint=mirror(environ), token=environ.get("HF_TOKEN", "").strip() or None)
    cache, token = reference.cache(environ), str(api.token or get_token() or "")
    login = "set HF_TOKEN, or run `hf auth login`"
    try:
        yield api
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
    except errors.RevisionNotFoundError:
        message = f"{reference.repo} has no revision {reference.revision or 'main'}."
        raise BadInput(message, "Check the address.", kind=ErrorKind.ABSENT) from None
    except errors.OfflineModeIsEnabled:
        message = f"{reference} is not in {cache}, and HF_HUB_OFFLINE forbids a download."
        raise BadInput(message, "Unset it, or name a GGUF file with --model.", kind=ErrorKind.NEEDS_MODEL) from None
    # Its HTTP library's errors share no base class with its own.
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise file_error("write to", cache, error) from None
        if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in (401, 403):
            hint = f"Check the name, and that the mirror has it if you use one. If it needs a token, {login}."
            raise BadInput(f"The hub refuses {reference} (HTTP {status}).", hint, kind=ErrorKind.DENIED) from None
        why = scrubbed(without(token.split(), str(error)).strip().partition("\n")[0]) or type(error).__name__
        raise NotNow(f"Can't download {reference}: {why.rstrip('.')}.", _AGAIN, kind=ErrorKind.DOWNLOAD) from None

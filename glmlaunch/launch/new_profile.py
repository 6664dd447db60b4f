"""Write a new profile, once it is known to read back and to build a command."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from glmlaunch.core.flags import Flag, FlagTable, Role, Setting
from glmlaunch.core.profile import Profile, escape, parse_port
from glmlaunch.core.rung import MTP, Rung
from glmlaunch.core.selection import Selection
from glmlaunch.core.target import Target
from glmlaunch.core.variables import picks_gpus
from glmlaunch.engine.arguments import chosen_flags
from glmlaunch.engine.engines import BY_NAME
from glmlaunch.errors import BadInput, ErrorKind, NotNow
from glmlaunch.home import Home
from glmlaunch.home.template import Draft, as_args, as_path
from glmlaunch.launch.access import is_local
from glmlaunch.launch.launcher import Launcher
from glmlaunch.models.download import local_copy
from glmlaunch.models.hub import HEADS, PROJECTOR, HubReference, cached_sidecar
from glmlaunch.models.weights import Weights, open_weights
from glmlaunch.progress import SILENT, Progress

# With a draft type, so that draft-model flags are kept.
_ANY_RUNG = Target(Rung(4096, 0, "f16", "f16", MTP))
_RANK_POOLING = 4


def find_binary(typed: str, home: Home) -> str:
    """A path, or a name on PATH. A symlink stays one, so that it can be pointed at the next build."""
    on_path = None if "/" in typed else shutil.which(typed, path=home.environ.get("PATH"))
    return os.path.abspath(on_path or os.path.expanduser(typed))


def binary_on_path(home: Home) -> str:
    if found := shutil.which("llama-server", path=home.environ.get("PATH")):
        return found
    raise BadInput(
        "There is no llama-server on PATH.",
        "Name yours with --binary, or get one:\n"
        "  a release or the source: https://github.com/ggml-org/llama.cpp\n"
        "  conda install -c conda-forge llama.cpp",
        kind=ErrorKind.NEEDS_BINARY,
    )


def launcher_for(home: Home, name: str, draft: Draft) -> Launcher:
    """A launcher on a profile that is not written yet."""
    try:
        raw = draft.to_toml().encode()
    except UnicodeEncodeError:
        raise BadInput("A path or flag is not UTF-8 text, which a profile must be.", "Rename the file.") from None
    return Launcher(
        home, Profile.from_toml(raw, home.profile_path(name), home.path, home.environ, BY_NAME), selection=Selection()
    )


def init_profile(
    home: Home,
    name: str,
    binary: str,
    model: str,
    flags: Sequence[Flag] = (),
    progress: Progress = SILENT,
    *,
    warns_of_key: bool = True,
) -> tuple[Path, list[str]]:
    """Returns the profile's path, and what the operator should know about it.

    `model` is a path or `ORG/REPO[:QUANT]`. It is looked at last, so that no mistake comes to light after a download.
    """
    home.require_no_profile(name)
    chosen = {name: escape(value) for name, value in home.environ.items() if picks_gpus(name)}
    draft = Draft(as_path(find_binary(binary, home), home.environ), escape(model), env=chosen)
    notes = [f"Your shell chooses the GPUs with {name}, so it is in the profile's [env]." for name in chosen]
    if folders := home.environ.get("LD_LIBRARY_PATH"):
        try:
            launcher_for(home, name, draft).build.files()
        except (BadInput, NotNow):
            draft = replace(draft, env=chosen | {"LD_LIBRARY_PATH": escape(folders)})
            notes.append("The binary needs your LD_LIBRARY_PATH, so it is in the profile's [env].")
    launcher = launcher_for(home, name, draft)
    with _typed("--binary"):
        table = launcher.build.table
    given = {table.canonical(flag.name) for flag in flags}

    def is_open(*settings: Setting) -> bool:
        """Whether the build has the first setting, and the operator's flags leave all of them alone."""
        return bool(table.get(settings[0])) and given.isdisjoint(map(table.canonical, settings))

    # Without an alias, the API's name for the model is its path. `status` reads the metrics.
    defaults = {Setting.ALIAS: (name,), Setting.METRICS: ()}
    # Tool calls need Jinja templates, which are off by default in a build that has no flag to turn them off.
    if not (table.spec(Setting.JINJA).opposite or any(table.spec(name).has(Role.TEMPLATE) for name in given)):
        defaults[Setting.JINJA] = ()
    rest = [Flag(table.spelling(setting), values) for setting, values in defaults.items() if is_open(setting)]
    for flag in flags:
        if flag.is_variable:
            raise BadInput(f"{flag.name} is a variable.", "Set it under [env] once the profile is written.")
        if flag.name in table.names(Setting.HOST) and len(flag.values) == 1:
            draft = replace(draft, host=escape(flag.values[0]))
        elif flag.name in table.names(Setting.PORT) and len(flag.values) == 1:
            draft = replace(draft, port=parse_port(flag.values[0]))
        else:
            rest.append(flag)
    checked = list(chosen_flags(launcher.profile, _ANY_RUNG, rest, table, home.environ))
    notes += secret_notes(checked, table)
    sidecars = {Setting.PROJECTOR: PROJECTOR} if is_open(Setting.PROJECTOR, Setting.NO_PROJECTOR) else {}
    # Only a name that starts as a head's does: one such as air-mtp-Q4_0.gguf may be a second whole model.
    sidecars |= {Setting.DRAFT_MODEL: "/" + HEADS["mtp"]} if is_open(Setting.DRAFT_MODEL) else {}
    weights = typed_model(home, model, progress, sidecars.values())
    reference = HubReference.parse(model, home.environ)
    for setting, mark in sidecars.items():
        if reference and (found := cached_sidecar(reference, Path(weights.path), mark)):
            checked.append(Flag(table.spelling(setting), (str(found),)))
            notes.append(f"{found.name} comes with the model, so the profile has it as {table.spelling(setting)}.")
    checked += _encoder_flags(weights, checked, table)
    draft = replace(draft, model=as_path(weights.path, home.environ), args=as_args(checked, table))
    if warns_of_key and not is_local(host := launcher_for(home, name, draft).profile.host):
        notes.append(
            f"On {host} the server starts only with an API key, or with open_to_network = true in the profile."
        )
    return home.create_profile(name, draft.to_toml()), notes


def typed_model(home: Home, typed: str, progress: Progress = SILENT, sidecars: Collection[str] = ()) -> Weights:
    """What --model names, downloaded if need be."""
    if reference := HubReference.parse(typed, home.environ):
        path = str(local_copy(reference, home.environ, progress, sidecars))
        progress.note(f"{reference} is {path}")
    else:
        path = os.path.abspath(os.path.expanduser(typed))
    with _typed("the model's path"):
        return open_weights(path, "model", home.cache)


def _encoder_flags(weights: Weights, given: Sequence[Flag], table: FlagTable) -> list[Flag]:
    """A model that generates no text answers only on the route that one of these flags opens."""
    names = (*table.names(Setting.EMBEDDINGS), *table.names(Setting.RERANKING))
    pooling = weights.number("pooling_type")
    is_causal = weights.metadata.get(f"{weights.architecture}.attention.causal", True)
    if (is_causal and not pooling) or any(flag.name in names for flag in given):
        return []
    ranks = pooling == _RANK_POOLING or "cls.output.weight" in weights.tensors or "cls.weight" in weights.tensors
    return [Flag(table.spelling(Setting.RERANKING if ranks else Setting.EMBEDDINGS))]


@contextlib.contextmanager
def _typed(option: str) -> Iterator[None]:
    """A path that was just typed and is absent is a mistake, and no reason to try again later."""
    try:
        yield
    except NotNow as error:
        raise BadInput(error.message, f"Check {option}.", kind=ErrorKind.ABSENT) from None


def secret_notes(flags: Sequence[Flag], table: FlagTable) -> list[str]:
    specs = dict.fromkeys(table.spec(flag.name) for flag in flags)
    return [
        f"{spec.name} is not stored: the profile takes it from ${spec.detail}."
        for spec in specs
        if spec.has(Role.SECRET)
    ]

"""A bash script that keeps the gate's promises on a host without Python."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files

from glmlaunch.core.flags import Setting
from glmlaunch.core.secrets import is_secret
from glmlaunch.core.setup import WeightFile
from glmlaunch.core.target import Target
from glmlaunch.core.variables import API_KEY, API_KEY_FILE
from glmlaunch.engine.build import Build, compiled_in_folders
from glmlaunch.engine.devices import list_devices
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.errors import BadInput, GlmlaunchError
from glmlaunch.export.admitted import Entry, Export, admitted, comment, own_variables, shown_command, withheld_variables
from glmlaunch.launch.access import tools_in
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.launch.targets import resolve, selected_target

# A script can't parse a GGUF header, so it hashes a stretch that is longer than any.
_HEAD_BYTES = 32 * 2**20
_PLAIN_WORD = re.compile(r"[A-Za-z0-9_@%+=:./-]+")


def shell_script(launcher: Launcher) -> Export:
    _require_checkable(launcher)
    entries, warnings = admitted(launcher, listens=True)
    profile, build, first = launcher.profile, launcher.build, entries[0]
    patterns = _patterns(launcher, entries)
    default = _default(launcher, entries, warnings)
    heads: dict[str, str] = {}
    variables = {name: value for name, value in own_variables(first).items() if _in_all(entries, name, value)}
    offered = [entry for entry in entries if patterns[entry.model_id]]
    arms = [_arm(entry, patterns[entry.model_id], variables, heads) for entry in offered]
    for entry in entries:
        if not patterns[entry.model_id]:
            warnings.append(f"{entry.target} is left out, because its name starts another kind of speculation.")
    secrets = list(dict.fromkeys(name for entry in entries for name in withheld_variables(entry)))
    warnings += [f"The script holds no secret: it takes {name} from its environment." for name in secrets]
    warnings += dict.fromkeys(note for entry in entries for note in shown_command(entry.command)[1])
    salt = launcher.home.salt
    compared = {name: value for name, value in profile.env.items() if name in secrets and not is_secret(name)}
    parts = {
        "SALT": salt,
        "DIGESTS": _rows(
            (name, hashlib.sha256(os.fsencode(salt + value)).hexdigest()) for name, value in compared.items()
        ),
        "TITLE": comment(f"The admitted rungs of {profile.name}, written by `glmlaunch export shell`."),
        "DEFAULT": _quote(patterns[default.model_id][0] if default else ""),
        "AXES": _axes(profile.env_prefix, default),
        "OFFERED": _quote("\n".join(f"  {entry.description}" for entry in offered)),
        "HOST": _quote(profile.host),
        "PORT": str(profile.port),
        "OPEN": str(profile.open_to_network).lower(),
        "BINARY": _quote(launcher.binary),
        "LOADER": _quote(build.loader or ""),
        "WRAPPER": _words(first.command.wrapper),
        "FOLDER": _quote(first.command.cwd),
        "BUILD": _rows((file.sha256 or "", file.path) for file in build.files()),
        "BACKEND_FOLDERS": _words(_backend_folders(build)),
        "SYSTEM_CONFIG": _quote(str(build.system_config or "")),
        "SECRETS": _words(secrets),
        "KEPT": " | ".join(dict.fromkeys([API_KEY, API_KEY_FILE, *secrets])),
        "VARIABLES": _rows((f"{name}={value}",) for name, value in variables.items()),
        "PASS_SECRETS": "".join(f'export {name}="${name}"\n' for name in secrets),
        "HEAD_BYTES": str(_HEAD_BYTES),
        "ARMS": "\n".join(arms),
    }
    template = files(__package__).joinpath("script.sh.in").read_text(encoding="utf-8")
    text = re.sub(r"@([A-Z_]+)@", lambda found: parts[found[1]], template)
    return Export(text, offered, warnings)


def _require_checkable(launcher: Launcher) -> None:
    profile, engine = launcher.profile, launcher.build.engine
    beyond = {"workers": profile.workers, "fallbacks": profile.fallback, engine.name: engine is not LLAMA_CPP}
    if named := [what for what, is_used in beyond.items() if is_used]:
        raise BadInput(
            f"A shell script can't check {' or '.join(named)}, which {profile.name} uses.",
            f"Start it through glmlaunch: {launcher.home.command_line('serve', profile.name)}",
        )


def _meant(launcher: Launcher, typed: str | Target) -> Target | None:
    try:
        standing = assess(launcher, resolve(launcher, typed))
        return standing.target if standing.admitted else None
    except GlmlaunchError:
        return None


def _patterns(launcher: Launcher, entries: Sequence[Entry]) -> dict[str, list[str]]:
    """For each entry the words that `serve` takes to mean it: names, the rung, and the rung left open."""
    rungs = [entry.target.rung for entry in entries]
    words = [*launcher.profile.rungs, *(entry.target.typed for entry in entries)]
    words += [*map(str, rungs), *(str(rung.triple) for rung in rungs)]
    meanings = {word: _meant(launcher, word) for word in dict.fromkeys(words)}
    return {e.model_id: [word for word, meant in meanings.items() if e.target.is_same(meant)] for e in entries}


def _default(launcher: Launcher, entries: Sequence[Entry], warnings: list[str]) -> Entry | None:
    saved = selected_target(launcher, overridden=False)
    if saved is None:
        only = replace(entries[0].target, automatic=True)
        return entries[0] if len(entries) == 1 and assess(launcher, only).admitted else None
    meant = _meant(launcher, saved)
    chosen = next((entry for entry in entries if entry.target.is_same(meant)), None)
    if chosen is None:
        warnings.append(f"The selected rung {saved} is not admitted, so give the script a rung as its argument.")
    return chosen


def _axes(prefix: str | None, default: Entry | None) -> str:
    if not prefix:
        return ""
    values: dict[str, object] = dict.fromkeys(("CTX", "NCMOE", "KV"), "?")
    if default:
        rung = default.target.rung
        values = {"CTX": rung.ctx, "NCMOE": rung.n_cpu_moe, "KV": rung.kv}
    given = "".join(f"${{{prefix}_{axis}:-}}" for axis in values)
    triple = "/".join(f"${{{prefix}_{axis}:-{value}}}" for axis, value in values.items())
    return (
        f"# {prefix}_CTX, {prefix}_NCMOE and {prefix}_KV each replace one axis of it.\n"
        f'if [[ -n "{given}" ]]; then\n  asked="{triple}"\nfi\n'
    )


def _in_all(entries: Sequence[Entry], variable: str, value: str) -> bool:
    return all(entry.command.env.get(variable) == value for entry in entries)


def _arm(entry: Entry, patterns: Sequence[str], shared: Mapping[str, str], heads: dict[str, str]) -> str:
    flags = shown_command(entry.command)[0].without([Setting.HOST, Setting.PORT, Setting.API_KEY_FILE]).flags
    own = [f"{name}={value}" for name, value in own_variables(entry).items() if name not in shared]
    lines = [
        f"{' | '.join(map(_quote, patterns))})",
        f"  rung={_quote(entry.description)}",
        f"  flags=({_rows((flag.words for flag in flags), '    ')})",
        f"  weights=({_rows((_fingerprint(file, heads) for file in entry.prepared.setup.weights), '    ')})",
        f"  gpus=({_rows(_gpus(entry), '    ')})",
        f"  key_files=({_words(entry.access.files)})",
        f"  tools={_quote(', '.join(tools_in(entry.command)))}",
        *([f"  variables+=({_words(own)})"] if own else []),
        "  ;;",
    ]
    return "\n".join(f"  {line}" for line in lines)


def _fingerprint(file: WeightFile, heads: dict[str, str]) -> tuple[str, ...]:
    if file.path not in heads:
        with open(file.path, "rb") as opened:
            heads[file.path] = hashlib.sha256(opened.read(_HEAD_BYTES)).hexdigest()
    return file.path, f"{file.size} bytes, head {heads[file.path][:16]}, samples {file.sample_sha256[:16]}"


def _gpus(entry: Entry) -> Iterator[tuple[str, str]]:
    """As `--list-devices` words them, whose total can differ from NVML's."""
    build = entry.launcher.build
    listed = {row.device: row for row in list_devices(build, build.env)} if entry.prepared.setup.gpus else {}
    for gpu in entry.prepared.setup.gpus:
        yield gpu.device, f"{listed[gpu.device].name} ({listed[gpu.device].total_mib} MiB)"


def _backend_folders(build: Build) -> list[str]:
    core = next((path for name, path in build.linked.items() if name.startswith("libggml.")), build.executable)
    return [folder for folder in compiled_in_folders(core) if not folder.endswith((".c", ".cpp", ".h"))]


def _rows(rows: Iterable[Sequence[str]], indent: str = "") -> str:
    """An array's content, a row to a line."""
    lines = [f"\n{indent}  {_words(row)}" for row in rows]
    return "".join(lines) + (f"\n{indent}" if lines else "")


def _words(words: Iterable[str]) -> str:
    return " ".join(map(_quote, words))


def _quote(text: str) -> str:
    """In a form that shellcheck does not take for a slip, and in ASCII, which no editor or paste rewrites."""
    if _PLAIN_WORD.fullmatch(text) and text not in ("done", "esac", "fi", "then", "do", "in"):
        return text
    if re.fullmatch(r"[ -~\n]*", text) and not re.search(r"""['$`\\"]|^~""", text):
        return f"'{text}'"
    escaped = {ord("\\"): "\\\\", ord("'"): "\\'"}
    spelled = (escaped.get(byte) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}") for byte in os.fsencode(text))
    return f"$'{''.join(spelled)}'"

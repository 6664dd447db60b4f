"""What a Dockerfile gives its containers: their variables, folder, command, and the files that it copies in."""

import glob
import io
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from dockerfile_parse import DockerfileParser
from dockerfile_parse.util import WordSplitter, extract_key_values

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import docker
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation, Mount, located

# The library knows neither here-documents nor operators such as ${NAME:-default}.
_HERE_DOCUMENT = re.compile(
    r"""(?ms)^(?:[^#\n"']|"[^"\n]*+"|'[^'\n]*+')*? [0-9]?<<-?["']?([^\s<"']++).*?(?:^\t*\1$|(\Z))"""
)
_EDITED_SCRIPT = re.compile(r"(?:\b(?:sed|perl) +-\w*i[^&]{0,300}?|>> *)([^\s>]{1,200}\.(?:sh|env))\b")
_WITH_OPERATOR = re.compile(r"\$\{(\w++)(?:(:?-)([^{}]*+)|[^}]{1,200}+)\}")


@dataclass(frozen=True)
class Image:
    """One stage of a build. `base` is the published image that it starts from, and None is what that one decides."""

    base: str = ""
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None
    entrypoint: Sequence[str] | None = None
    command: Sequence[str] = ()
    copies: tuple[Mount, ...] = ()

    def run(self, outline: Invocation, entrypoint: Sequence[str] | None, command: Sequence[str]) -> Invocation | None:
        """What a container of it starts. The container's own settings win, and its entry point cancels CMD."""
        assert outline.container
        own = outline.container
        copies = (copy for copy in self.copies if own.host_path(copy.target) is None)
        container = replace(own, image=f"{own.image} {self.base}".strip(), mounts=(*own.mounts, *copies))
        env, folder = {**self.env, **outline.env}, outline.folder or self.folder
        if entrypoint is None:
            entrypoint, command = self.entrypoint, command or self.command
        return docker.in_container(replace(outline, env=env, folder=folder, container=container), entrypoint, command)


def read_image(text: str, file: str, base: str, context: Context, given: Mapping[str, str], target: str = "") -> Image:
    """The stage named `target`, or else the last. `given` are the build's arguments, and `base` is its folder."""
    text = _HERE_DOCUMENT.sub(lambda found: _without_document(found, file), text)
    # An empty line does not end a continued instruction, as the library would have it. Nor does a comment.
    text = re.sub(r"(?m)^[ \t]*$", "#", text)
    stages: dict[str, Image] = {}
    image, name, arguments, has_command = Image(), "", dict[str, str](), False
    for line in DockerfileParser(fileobj=io.BytesIO(f"{text}\n".encode())).structure:
        word, value, place = line["instruction"], line["value"].strip(), Place(file, line["startline"] + 1)
        known = arguments if word == "FROM" else {**arguments, **image.env}
        longest = max(map(len, known.values()), default=0)
        context.spend(place, len(value) + value.count("$") * longest + len(known) + len(image.copies))
        if word in ("ENV", "ARG") and value:
            for variable, setting in _assignments(value, known, place, context):
                context.secrets.watch(variable, setting)
                if word == "ENV":
                    context.spend(place, len(image.env))
                    image = replace(image, env={**image.env, variable: setting})
                else:
                    default = setting if "=" in value else arguments.get(variable, context.unset(variable, place))
                    arguments[variable] = given.get(variable, context.setting(variable) or default)
        elif word == "ENTRYPOINT":
            image = replace(image, entrypoint=_command(value), command=image.command if has_command else ())
        elif word == "RUN" and (edited := _EDITED_SCRIPT.search(value)):
            context.warn(place, f"This changes {edited[1]} in the image. The file is read without that change.")
        elif word == "CMD":
            image, has_command = replace(image, command=_command(value)), True
        elif word in ("FROM", "WORKDIR", "COPY", "ADD") and "--from=" not in value:
            words = docker.json_words(value) or WordSplitter(_plain(value, known, place, context), envs=known).split()
            words = [word for word in words if not word.startswith("--")] or [""]
            if word == "FROM":
                published = Image(words[0], folder=docker.IMAGE_FOLDER if docker.is_server_image(words[0]) else "/")
                image, name, has_command = stages.get(words[0].lower(), published), words[-1].lower(), False
            elif word == "WORKDIR":
                image = replace(image, folder=located(" ".join(words), image.folder or "/"))
            else:
                image = replace(image, copies=(*_copies(words, image.folder or "/", base), *image.copies))
        stages[name] = image
    if target and target.lower() not in stages:
        raise BadInput(f"{file} has no stage named {target}.", "Correct the build's target.")
    return stages[target.lower()] if target else image


def _without_document(found: re.Match[str], file: str) -> str:
    if found[2] is not None:
        place = Place(file, found.string.count("\n", 0, found.start()) + 1)
        raise BadInput(f"{place}: a here-document is not closed.", "End it with a line that has only its name.")
    return "RUN :" + "\n" * found[0].count("\n")


def _plain(value: str, known: Mapping[str, str], place: Place, context: Context) -> str:
    def resolved(found: re.Match[str]) -> str:
        if not found[2]:
            return context.unknown(context.made_up_name(place, found[0]), place, "this form of ${...} is not read")
        is_set = context.unknowns.without_unset(known.get(found[1], "")) or (found[2] == "-" and found[1] in known)
        return f"${{{found[1]}}}" if is_set else found[3]

    return _WITH_OPERATOR.sub(resolved, value)


def _assignments(value: str, known: Mapping[str, str], place: Place, context: Context) -> list[tuple[str, str]]:
    try:
        pairs = extract_key_values(True, {}, known, _plain(value, known, place, context))
    except (ValueError, IndexError):
        raise BadInput(f"{place}: a word here is not NAME=VALUE.", "A value with spaces needs quotes.") from None
    return [(name, context.sized(setting, place)) for name, setting in pairs]


def _command(value: str) -> list[str]:
    words = docker.json_words(value)
    return ["sh", "-c", value] if words is None else words


def _copies(words: Sequence[str], folder: str, base: str) -> list[Mount]:
    """A copy is followed like a mount, so that a script that the image starts can be read."""
    copies, target = [], posixpath.join(folder, words[-1])
    # Each folder with a wildcard multiplies the search, so only the last part of a path may have one.
    patterns = (os.path.split(located(word.lstrip("/") or ".", base)) for word in words[:-1] if "\0" not in word)
    found = (glob.glob(os.path.join(glob.escape(parent), name), include_hidden=True) for parent, name in patterns)
    for source in chain.from_iterable(found):
        is_into_folder = os.path.isfile(source) and (target.endswith(("/", "/.")) or target == folder)
        inside = posixpath.join(target, os.path.basename(source)) if is_into_folder else target
        copies.append(Mount(source, inside, is_copy=True))
    return copies

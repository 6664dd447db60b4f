"""`docker run` lines, and the volume and port syntax that compose shares with them."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from glmlaunch.importer.read import envfile, gpus
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.invocation import Container, Invocation, Mount, Published, located
from glmlaunch.importer.read.unknowns import first_marker

# Every other option of `docker run` takes a value.
_SWITCHES = re.compile(
    r"-[ditPq]+|--(detach|interactive|tty|rm|init|privileged|read-only|publish-all|quiet|replace|no-healthcheck"
    r"|oom-kill-disable|sig-proxy|disable-content-trust|env-host|no-hosts|use-api-socket|rmi)"
)
_LONG_NAMES = {"-e": "--env", "-v": "--volume", "-p": "--publish", "-w": "--workdir", "--net": "--network"}
IMAGE_FOLDER = "/app"
ONE_GPU = "The container gets {}, and the profile every GPU. Choose among them with --device in [args]."


def run_words(words: Sequence[str]) -> Sequence[str] | None:
    """What follows `docker run`, or None for any other command."""
    if os.path.basename(words[0]) in ("docker", "podman", "nerdctl"):
        for verb in (("run",), ("container", "run")):
            if tuple(words[1 : 1 + len(verb)]) == verb:
                return words[1 + len(verb) :]
    return None


def is_server_image(word: str) -> bool:
    return bool(re.search(r"llama[._-]?(cpp|server)", word, re.IGNORECASE)) and not word.startswith(("/", "."))


def parse_mount(text: str, folder: str) -> Mount:
    source, _, rest = text.partition(":")
    if not rest:
        return Mount(None, source)
    is_folder = source.startswith(("/", ".")) or first_marker(source)
    return Mount(located(source, folder) if is_folder else None, rest.partition(":")[0])


def parse_port(text: str) -> Published:
    address, host_port, container_port = ["", "", *text.partition("/")[0].rsplit(":", 2)][-3:]
    return Published(address.strip("[]"), host_port, container_port)


def in_container(outline: Invocation, entrypoint: Sequence[str] | None, command: Sequence[str]) -> Invocation | None:
    """The command that the container runs. None when the image's own entry point is not llama-server."""
    assert outline.container
    image = outline.container.image
    outline = replace(outline, folder=outline.folder or IMAGE_FOLDER, wrapper=())
    if entrypoint is not None or (command and not command[0].startswith("-") and not first_marker(command[0])):
        return replace(outline, words=(*(entrypoint or ()), *command))
    names_model = "LLAMA_ARG_MODEL" in outline.env or "LLAMA_ARG_HF_REPO" in outline.env or "-hf" in command
    names_model = names_model or any(word.endswith(".gguf") for word in command)
    if is_server_image(image) or (names_model and "vllm" not in image):
        # The `full` images pick their tool by a first option.
        tool_chosen = tuple(command[:1]) in (("--server",), ("-s",)) and "full" in image
        return replace(outline, words=("", *command[tool_chosen:]))
    return None


def read_run(invocation: Invocation, words: Sequence[str], base: str, context: Context) -> Invocation | None:
    place, folder = invocation.place, invocation.folder or base
    options, rest = _split(words, context)
    if not rest:
        return None
    env: dict[str, str] = {}
    mounts, ports, cards = [], [], list[str]()
    for name, value in sorted(options, key=lambda option: option[0] != "--env-file"):
        if name == "--env-file":
            path = Path(context.unknowns.require(located(value, folder)))
            env |= _variables(
                envfile.for_docker(context.read_side_file(path, place, optional=False) or ""), invocation, context
            )
        elif name == "--env":
            env |= _variables([value], invocation, context)
        elif name == "--volume":
            mounts.append(parse_mount(value, folder))
        elif name == "--mount":
            mounts.append(_long_mount(value, folder))
        elif name == "--publish":
            ports.append(parse_port(value))
        elif name == "--gpus":
            cards += gpus.of_option(context.unknowns.require(value))
        elif name == "--device" and (card := gpus.of_device(value)):
            cards += card
        elif name == "--device" and is_one_gpu(value):
            context.warn(place, ONE_GPU.format(value))
        elif name not in ("--workdir", "--entrypoint", "--network"):
            context.leave_out(place, f"the container option {name}")
    last = dict(options)
    container = Container(rest[0], tuple(mounts), tuple(ports), last.get("--network") == "host", tuple(cards))
    entrypoint = _entrypoint(last["--entrypoint"]) if "--entrypoint" in last else None
    outline = replace(invocation, env=env, folder=last.get("--workdir"), container=container)
    return in_container(outline, entrypoint, rest[1:])


def _variables(settings: Sequence[str], invocation: Invocation, context: Context) -> dict[str, str]:
    env, place = {}, invocation.place
    for name, equals, given in (setting.partition("=") for setting in settings):
        context.unknowns.require(name)
        passed = given if equals else invocation.env.get(name, context.outside(name, place))
        passed = context.unseen_secret(name, place) if passed is None else passed
        if passed is not None:
            env[name] = passed
    return env


def is_one_gpu(device: str) -> bool:
    return bool(re.match(r"/dev/(dri/(renderD|card)|nvidia)[0-9]", device))


def _entrypoint(value: str) -> list[str]:
    """Podman also takes a JSON list."""
    words = json_words(value)
    return list(filter(None, [value])) if words is None else words


def json_words(value: str) -> list[str] | None:
    with suppress(ValueError):
        if isinstance(words := json.loads(value), list):
            return [str(word).encode(errors="replace").decode() for word in words]
    return None


def _split(words: Sequence[str], context: Context) -> tuple[list[tuple[str, str]], list[str]]:
    options = []
    rest = list(reversed(words))
    image_at = next((at for at, word in enumerate(rest) if is_server_image(word)), len(rest))
    # An unknown word is the image, unless the image is still to come.
    while rest and (rest[-1].startswith("-") or (first_marker(rest[-1][:1]) and len(rest) - 1 > image_at)):
        name, equals, value = rest.pop().partition("=")
        if not context.unknowns.without_unset(name):
            continue
        # In `-dp 80:80` the last letter takes the value.
        name = re.sub(r"^-[ditPq]+(?=[evpw])", "-", name)
        if re.fullmatch(r"-[evpw].+", name):
            name, value = name[:2], name[2:] + equals + value
        elif not equals and rest and not _SWITCHES.fullmatch(context.unknowns.require(name)):
            value = rest.pop()
        if name == "--secret" and (fields := _fields(value)).get("type") == "env":
            # Podman fills the variable, so its value comes from outside the file.
            name, value = "--env", fields.get("target") or fields.get("source") or value.partition(",")[0]
        options.append((_LONG_NAMES.get(name, name), value))
    return options, rest[::-1]


def _fields(text: str) -> dict[str, str]:
    return dict(part.partition("=")[::2] for part in text.split(","))


def _long_mount(text: str, folder: str) -> Mount:
    fields = _fields(text)
    source = fields.get("source") or fields.get("src", "")
    target = fields.get("target") or fields.get("destination") or fields.get("dst", "")
    return Mount(located(source, folder) if fields.get("type") == "bind" else None, target)

"""A compose file, with its `.env`, its override file and the services that it extends."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import docker, envfile, gpus, limits, yamltree
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.dockerfile import Image, read_image
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Container, Invocation, Mount, Published, located
from glmlaunch.importer.read.unknowns import Unknown
from glmlaunch.importer.read.wrappers import split_quoted, starts_server
from glmlaunch.importer.read.yamltree import Entry

_CARRIED = (
    "image", "command", "entrypoint", "environment", "env_file", "volumes", "ports", "working_dir", "network_mode",
    "extends", "gpus", "build",
)  # fmt: skip
_MAY_LAUNCH = re.compile(r"llama|sh\b")
_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{)")
_BRACED = re.compile(r"([A-Za-z_]\w*)(?:(:?[-+?])(.*))?", re.DOTALL)


def read_compose(
    root: Entry, path: Path | None, base: str, context: Context, given: Mapping[str, str] | None = None
) -> Iterator[Invocation]:
    project = _Project(base, context)
    project.dotenv.update(given or {})
    services = dict(root["services"].fields)
    for override in _override_files(path):
        context.warn(Place(str(override)), "This file is applied too, as compose does.")
        for name, service in yamltree.load(context.read(override), str(override))["services"].fields.items():
            services[name] = _merged(services[name], service) if name in services else service
    for entry in root["include"].listed:
        yield from project.included(entry)
    limits.LAUNCHES.check(len(services), root.place)
    for name, service in services.items():
        with context.entry(name, service.place):
            service = project.extended(service, services)
            if invocation := project.invocation(name, service):
                for key, entry in service.fields.items():
                    if key not in _CARRIED:
                        but = ", but for its choice of GPUs" if key in ("deploy", "devices") else ""
                        context.leave_out(entry.place, f"the {key} of the service {name}{but}")
                yield invocation
            else:
                context.leave_out(service.place, f"{name}, which does not start llama-server")


def _override_files(path: Path | None) -> list[Path]:
    if path is None or path.stem not in ("compose", "docker-compose"):
        return []
    return [file for suffix in ("yaml", "yml") if (file := path.with_name(f"{path.stem}.override.{suffix}")).is_file()]


def _as_list(environment: Entry) -> list[Entry]:
    pairs = environment.fields.items()
    return environment.items + [replace(e, text=name if e.text is None else f"{name}={e.text}") for name, e in pairs]


def _merged(base: Entry, over: Entry) -> Entry:
    """Lists add up with the later entry winning; everything else is replaced."""
    fields = dict(base.fields)
    for key, entry in over.fields.items():
        if entry.tag == "!reset":
            fields.pop(key, None)
        elif key == "environment" and entry.tag != "!override":
            fields[key] = Entry(entry.place, items=_as_list(base[key]) + _as_list(entry))
        elif key in ("volumes", "ports", "env_file") and entry.tag != "!override":
            fields[key] = Entry(entry.place, items=base[key].listed + entry.listed)
        elif key in ("build", "args") and entry.fields and entry.tag != "!override":
            under = Entry(entry.place, fields={"context": base[key]}) if base[key].text else base[key]
            fields[key] = _merged(under, entry)
        else:
            fields[key] = entry
    return Entry(over.place, fields=fields)


class _Project:
    def __init__(self, base: str, context: Context) -> None:
        self.base = base
        self.context = context
        self.dotenv: dict[str, str] = {}
        if (path := Path(base, ".env")).is_file():
            text = context.read_side_file(path, Place(str(path)), optional=True) or ""
            for name, value in envfile.for_compose(text, str(path), self.interpolate):
                self.dotenv[name] = value
                context.secrets.watch(name, value)

    def _variable(self, name: str, place: Place) -> str | None:
        value = self.context.outside(name, place)
        return self.dotenv.get(name) if value is None else value

    def interpolate(self, text: str, place: Place) -> str:
        result, at = "", 0
        while found := _REFERENCE.search(text, at):
            end = found.end() if found[1] or found[2] else _closing_brace(text, found.end(), place)
            value = found[1] or self._expand(found[2] or text[found.end() : end - 1], place)
            result, at = self.context.sized(result + text[at : found.start()] + value, place), end
        return result + text[at:]

    def _expand(self, inside: str, place: Place) -> str:
        if not (found := _BRACED.fullmatch(inside)):
            raise BadInput(f"{place}: compose does not accept this ${{...}}.", "Write $$ for a literal $.")
        name, symbol, word = found.groups("")
        self.context.expanded.add(name)
        value = self._variable(name, place)
        present = bool(value) if symbol.startswith(":") else value is not None
        if symbol.endswith("-" if not present else "+"):
            with self.context.nested(place):
                return self.interpolate(word, place)
        if symbol.endswith("+"):
            return ""
        if present:
            return value or ""
        if symbol:
            return self.context.unknowns.marker(Unknown(name, place, "it must be given"))
        return self.context.unset(name, place)

    def _text(self, entry: Entry) -> str:
        self.context.spend(entry.place, len(entry.text or ""))
        return self.interpolate(entry.text or "", entry.place)

    def _path(self, text: str, place: Place) -> str:
        return self.interpolate("${HOME}", place) + text[1:] if text.startswith("~") else text

    def _folder(self, entry: Entry) -> str:
        """Where its relative paths start: a service that is extended brings its own file's folder."""
        return os.path.dirname(entry.place.file) if os.path.isabs(entry.place.file) else self.base

    def included(self, entry: Entry) -> list[Invocation]:
        """It is a project of its own: paths start at its folder, and its `.env` fills in what ours lacks."""
        if entry.fields.keys() - {"path"} or entry["path"].items:
            self.context.leave_out(entry.place, "an include with options or overrides; import its file by itself")
            return []
        name = self._path(self._text(entry["path"] if entry.fields else entry), entry.place)
        path = Path(located(self.context.unknowns.require(name), self.base))
        text = self.context.read_side_file(path, entry.place, optional=True)
        if text is None:
            return []
        self.context.spend(entry.place, 4 * len(text) + 1000)
        with self.context.nested(entry.place):
            return list(read_compose(yamltree.load(text, str(path)), None, str(path.parent), self.context, self.dotenv))

    def extended(self, service: Entry, services: dict[str, Entry]) -> Entry:
        extends = service["extends"]
        if not (name := extends.text or extends["service"].text):
            return service
        if file := self._text(extends["file"]):
            path = Path(self.context.unknowns.require(located(file, self._folder(extends))))
            text = self.context.read_side_file(path, extends.place, optional=False) or ""
            self.context.spend(extends.place, 4 * len(text))
            services = yamltree.load(text, str(path))["services"].fields
        if name not in services:
            raise BadInput(f"{extends.place}: there is no service {name} to extend.", "Correct the name.")
        with self.context.nested(extends.place):
            return _merged(self.extended(services[name], services), service)

    def invocation(self, name: str, service: Entry) -> Invocation | None:
        container = Container(
            self._text(service["image"]),
            tuple(self._mount(entry) for entry in reversed(service["volumes"].items)),
            tuple(self._port(entry) for entry in service["ports"].items),
            self._text(service["network_mode"]) == "host",
            tuple(self._gpus(service)),
        )
        place = service["command"].place
        folder = self._text(service["working_dir"]) or None
        entrypoint, command = self._words(service["entrypoint"]), self._words(service["command"]) or ()
        inline = self._variables(service["environment"])
        outline = Invocation((), place, inline, folder, container=container, name=name)
        image = self._built(service["build"])
        # Another service's missing env_file must not stop the import.
        found = image.run(outline, entrypoint, command)
        is_wanted = found and found.words and (starts_server(found) or _MAY_LAUNCH.search(" ".join(found.words)))
        env = self._environment_files(service, required=bool(is_wanted)) | inline
        return image.run(replace(outline, env=env), entrypoint, command)

    def _built(self, build: Entry) -> Image:
        if build.text is None and not build.fields:
            return Image()
        folder = located(self._text(build["context"] if build.fields else build) or ".", self._folder(build))
        file = located(self._text(build["dockerfile"]) or "Dockerfile", folder)
        if not (text := self._text(build["dockerfile_inline"])):
            if not os.path.isfile(file):
                self.context.warn(build.place, f"{file} is absent, so its ENV, ENTRYPOINT and CMD are not imported.")
                return Image()
            text = self.context.read(Path(file))
        return read_image(text, file, folder, self.context, self._variables(build["args"]), self._text(build["target"]))

    def _gpus(self, service: Entry) -> Iterator[str]:
        for request in (*service["deploy"]["resources"]["reservations"]["devices"].items, *service["gpus"].listed):
            named = [self._text(entry) for entry in request["device_ids"].listed]
            for name in named or gpus.first(self._text(request["count"])):
                yield from gpus.of_device(name) or name.split(",")
        for entry in service["devices"].items:
            yield from gpus.of_device(device := self._text(entry))
            if docker.is_one_gpu(device):
                self.context.warn(entry.place, docker.ONE_GPU.format(device))

    def _words(self, entry: Entry) -> tuple[str, ...] | None:
        if entry.text is not None:
            return split_quoted(self._text(entry).replace("\\\n", " "), entry.place)
        return tuple(map(self._text, entry.items)) if entry.tag.endswith(":seq") or entry.items else None

    def _variables(self, listed: Entry) -> dict[str, str]:
        env = {}
        for entry in _as_list(listed):
            name, equals, given = self._text(entry).partition("=")
            value = given if equals else self._variable(name, entry.place)
            value = self.context.unseen_secret(name, entry.place) if value is None else value
            if value is not None:
                env[name] = value
                self.context.secrets.watch(name, value)
        return env

    def _environment_files(self, service: Entry, *, required: bool) -> dict[str, str]:
        env: dict[str, str] = {}
        project_values = dict(self.dotenv)
        for entry in service["env_file"].listed:
            name = self._path(self._text(entry["path"] if entry.fields else entry), entry.place)
            path = Path(located(self.context.unknowns.require(name) if required else name, self._folder(entry)))
            optional = not required or (entry["required"].text or "").lower() == "false"
            text = self.context.read_side_file(path, entry.place, optional=optional) or ""
            self.context.spend(entry.place, len(text))
            pairs: Iterable[tuple[str, str]] = envfile.for_compose(text, str(path), self.interpolate)
            if entry["format"].text == "raw":
                lines = [Entry(entry.place, text=line.replace("$", "$$")) for line in envfile.for_docker(text)]
                pairs = self._variables(Entry(entry.place, items=lines)).items()
            for variable, value in pairs:
                env[variable] = value
                self.dotenv.setdefault(variable, value)
        # A file's values serve the lines below them, but not the compose file itself.
        self.dotenv = project_values
        return env

    def _mount(self, entry: Entry) -> Mount:
        if not entry.fields:
            return docker.parse_mount(self._path(self._text(entry), entry.place), self._folder(entry))
        source = located(self._path(self._text(entry["source"]), entry.place), self._folder(entry))
        return Mount(source if entry["type"].text == "bind" else None, self._text(entry["target"]))

    def _port(self, entry: Entry) -> Published:
        if not entry.fields:
            return docker.parse_port(self._text(entry))
        return Published(*(self._text(entry[key]) for key in ("host_ip", "published", "target")))


def _closing_brace(text: str, at: int, place: Place) -> int:
    depth = 1
    for found in re.compile(r"[{}]").finditer(text, at):
        depth += 1 if found[0] == "{" else -1
        if not depth:
            return found.end()
    raise BadInput(f"{place}: a ${{ is not closed.", "Close it, or write $$ for a literal $.")

"""Audit servers that are already up. Nothing is stored."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.checks.depths import drill
from glmlaunch.audit.checks.fidelity import Forcing
from glmlaunch.audit.endpoint import Endpoint, Native, Request
from glmlaunch.audit.examination import Examination
from glmlaunch.audit.meter import Meter
from glmlaunch.audit.openai import OpenAI
from glmlaunch.audit.options import Options
from glmlaunch.audit.prompts import PASSAGES
from glmlaunch.audit.result import Report
from glmlaunch.core.secrets import keys_in, listed_keys, without
from glmlaunch.engine.client import Client, RequestFailed
from glmlaunch.errors import BadInput, ErrorKind, GlmlaunchError, NotNow
from glmlaunch.host.files import file_error
from glmlaunch.probe.pace import Pace
from glmlaunch.progress import SILENT, Progress
from glmlaunch.text import decode

KEY_VARIABLE, REFERENCE_KEY_VARIABLE = "LLAMA_API_KEY", "GLMLAUNCH_REFERENCE_API_KEY"
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/v1", "/completion", "/health")


@dataclass(frozen=True)
class Address:
    """A server to audit. `url` is safe to show. `login` is the `user:password@` that was typed in it."""

    url: str
    login: str = field(default="", repr=False)
    key: str | None = field(default=None, repr=False)
    model: str | None = None

    @classmethod
    def parse(cls, typed: str, option: str, key: str | None = None, model: str | None = None) -> "Address":
        """No error quotes what was typed, which can hold a password."""
        try:
            parts = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if not usable or parts.query or parts.fragment or "@" in parts.path or any(map(str.isspace, typed.strip())):
            raise BadInput(
                f"{option} is not a server's address.",
                f"Write it as http://127.0.0.1:8080, with no query. A key goes in {KEY_VARIABLE} or --api-key-file.",
            )
        login, at, host = parts.netloc.rpartition("@")
        path = parts.path.rstrip("/")
        path = next((path.removesuffix(route) for route in _ROUTES if path.endswith(route)), path)
        return cls(f"{parts.scheme}://{host}{path}", login + at, key, model)

    def client(self, timeout_s: float) -> Client:
        return Client(self.url.replace("://", f"://{self.login}", 1), key=self.key, timeout_s=timeout_s)

    @property
    def secrets(self) -> list[str]:
        password = self.login.rstrip("@").rpartition(":")[2]
        return [self.key or "", password, unquote(password)]


def read_key(path: Path | None, environ: Mapping[str, str], variable: str) -> str | None:
    """The first key of the file, else of the variable; both can list several, as for llama-server."""
    if path is None:
        return next(iter(listed_keys(environ.get(variable, ""))), None)
    try:
        keys = keys_in(decode(path.read_bytes(), path))
    except OSError as error:
        raise BadInput(file_error("read", path, error).message, "Name a file whose first line is the key.") from None
    if not keys:
        raise BadInput(f"{path} holds no key.", "Put the key on its first line.")
    return keys[0]


def audit_url(
    address: Address,
    reference: Address | None,
    options: Options,
    progress: Progress = SILENT,
    *,
    window: int | None = None,
    slots: int | None = None,
) -> Report:
    """`window` and `slots` stand in for what the servers say of themselves."""
    secrets = [*address.secrets, *(reference.secrets if reference else [])]
    try:
        with contextlib.ExitStack() as stack:
            progress.update("connecting")
            addresses = [address, reference] if reference else [address]
            servers = _connect([(each, stack.enter_context(each.client(options.timeout_s))) for each in addresses])
            for server in servers:
                server.window = min(filter(None, (server.window, window)), default=None)
                server.slots = slots or server.slots
            report = _examine(address.url, servers[0], servers[1] if reference else None, options, progress)
    except GlmlaunchError as error:
        error.args = (message := without(secrets, error.message),)
        error.message = message
        raise
    # A server can quote the key in an error.
    for name, check in report.checks.items():
        figures = json.loads(without([json.dumps(word)[1:-1] for word in secrets], json.dumps(check.figures)))
        report.checks[name] = replace(check, detail=without(secrets, check.detail), figures=figures)
    report.doubts = [without(secrets, doubt) for doubt in report.doubts]
    return report


def _examine(subject: str, server: Endpoint, plain: Endpoint | None, options: Options, progress: Progress) -> Report:
    no_reference = "" if plain else "give --reference-url, a server without speculation to compare with"
    doubts = []
    if plain and _drafts(plain):
        plain, no_reference = None, "the reference drafts too, so it is not plain decode"
        doubts.append("The --reference-url server also speculates, so it was not used. Start it without --spec-type.")
    agenda = Agenda(options, server.window, server.slots, plain.window if plain else None)
    forcing = Forcing(agenda, "glmlaunch must load the model itself for this check, so audit a rung without --url")
    exam = Examination(agenda, meter := Meter(Pace(progress, 0, 0)), forcing)
    try:
        meter.stage("speculative", 0)
        exam.ask_speculative(server, has_reference=plain is not None)
    except RequestFailed as error:
        exam.speculative.lose(error.message)
    try:
        if plain:
            meter.stage("plain", 0)
            exam.ask_plain(plain)
    except RequestFailed as error:
        exam.plain.lose(error.message)
    for warning in agenda.warnings:
        progress.warn(warning)
    if isinstance(server, OpenAI) and not server.has_timings:
        progress.warn("The server does not count its drafts, so the audit can't confirm that it speculates.")
    report = exam.report(subject, no_reference=no_reference)
    report.doubts += doubts
    return report


def _drafts(server: Endpoint) -> bool:
    with contextlib.suppress(RequestFailed):
        return bool(server.ask(drill(server, server.raw("Hello"))).drafted)
    return False


def _connect(clients: list[tuple[Address, Client]]) -> list[Endpoint]:
    """llama-server's own routes if all have them, else the OpenAI routes on all, so that all are asked alike."""
    natives = [_native(address, client) for address, client in clients]
    if all(natives):
        if len({tuple(server.raw(PASSAGES[0])) for server in natives if server}) > 1:
            raise BadInput("The two servers tokenize differently.", "Run the same model on both of them.")
        return [server for server in natives if server]
    servers: list[Endpoint] = []
    for (address, client), native in zip(clients, natives, strict=True):
        try:
            servers.append(server := OpenAI.connect(client, address.model))
        except RequestFailed as error:
            raise _unusable(address, error) from None
        if native:
            server.window, server.slots = native.window, native.slots
    return servers


def _native(address: Address, client: Client) -> Native | None:
    try:
        props = client.get("/props", timeout_s=30)
        if isinstance(props, dict) and props.get("role") == "router" and not address.model:
            raise BadInput(f"{address.url} is a router.", "Name one of its models with --model.")
        server = Native.connect(client, address.model)
        server.ask(Request(server.raw("Hello"), 1))
    except RequestFailed as error:
        if error.status in (None, 503):
            raise _unusable(address, error) from None
        return None
    return server


def _unusable(address: Address, error: RequestFailed) -> GlmlaunchError:
    if error.status in (401, 403):
        return BadInput(
            f"{address.url} {'refuses the key' if address.key or address.login else 'needs an API key'}.",
            f"Set {KEY_VARIABLE} or give --api-key-file. A different key for --reference-url goes in "
            f"{REFERENCE_KEY_VARIABLE}.",
            kind=ErrorKind.KEY,
        )
    if error.status in (None, 502, 503, 504):
        return NotNow(f"{address.url}{error.message}.", "Check the address, and that the server has loaded its model.")
    return BadInput(
        f"{address.url} completes no text: {error.message}.",
        "Give the server's base address, and with --model the model's name if it needs one.",
    )

"""Each client's settings for a connection. A new client is one function here, and its name in CLIENTS."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from glmlaunch.connect.connection import Connection
from glmlaunch.connect.files import AtLeast, ClientFile
from glmlaunch.host.cache import xdg_folder

Environ = Mapping[str, str]
# Clients insist on a key. This one also keeps them from sending the user's key for a hosted service.
_NO_KEY = "none"


@dataclass(frozen=True)
class Settings:
    """`use` is the shell text that starts the client, and `ca_variable` names a certificate for it to trust."""

    base_url: str
    use: str
    files: list[ClientFile] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    ca_variable: str = "NODE_EXTRA_CA_CERTS"
    note: str | None = None


def _pi(to: Connection, environ: Environ) -> Settings:
    folder, url = _place(environ, "PI_CODING_AGENT_DIR", "~/.pi/agent"), f"{to.url}/v1"
    model = {"id": to.model, "input": to.inputs, "contextWindow": to.window, "maxTokens": to.max_output}
    provider = {"baseUrl": url, "api": "openai-completions", "apiKey": to.key_variable or _NO_KEY}
    general: dict[tuple[str, ...], int] = {
        ("compaction", "reserveTokens"): to.max_output,
        # pi's own 20,000 would leave a small window full after a summary, and so bring another at every step.
        ("compaction", "keepRecentTokens"): min(to.window // 4, 20_000),
        ("retry", "provider", "timeoutMs"): AtLeast(to.timeout_s * 1000),
    }
    models = ClientFile(folder / "models.json", {("providers", to.name): provider | {"models": [model]}})
    use = shlex.join(["pi", "--model", f"{to.name}/{to.model}"])
    note = "pi applies the compaction limits and the timeout in settings.json to all of its models."
    return Settings(url, use, [models, ClientFile(folder / "settings.json", general)], note=note)


def _opencode(to: Connection, environ: Environ) -> Settings:
    own_folder = xdg_folder(environ, "XDG_CONFIG_HOME", ".config") / "opencode"
    folder = _place(environ, "OPENCODE_CONFIG_DIR", str(own_folder))
    # opencode reads both files, and the one that can have comments wins.
    commented = folder / "opencode.jsonc"
    is_there = commented.is_file() and f'"{to.name}"'.encode() in commented.read_bytes()
    path = _place(environ, "OPENCODE_CONFIG", str(commented if is_there else folder / "opencode.json"))
    # It expands {env:NAME} and {file:PATH} anywhere in the file. The server answers to any model name.
    model, url = re.sub(r"\{(?=env:|file:)", "(", to.model), to.url.replace("{", "%7B") + "/v1"
    options = {"baseURL": url, "apiKey": f"{{env:{to.key_variable}}}" if to.key_variable else _NO_KEY}
    timeouts = dict.fromkeys(("timeout", "headerTimeout", "chunkTimeout"), to.timeout_s * 1000)
    limit, modalities = {"context": to.window, "output": to.max_output}, {"input": to.inputs, "output": ["text"]}
    models = {model: {"limit": limit, "modalities": modalities}}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options | timeouts, "models": models}
    use = shlex.join(["opencode", "--model", f"{to.name}/{model}"])
    return Settings(url, use, [ClientFile(path, {("provider", to.name): provider})])


def _codex(to: Connection, environ: Environ) -> Settings:
    """The model and its window go into a profile of Codex's, so that they apply to no other model."""
    folder, name = _place(environ, "CODEX_HOME", "~/.codex"), to.name.replace(".", "_")
    provider = {"name": name, "base_url": f"{to.url}/v1", "wire_api": "responses"}
    key = {"env_key": to.key_variable} if to.key_variable else {}
    timeout = {"stream_idle_timeout_ms": to.timeout_s * 1000}
    profile: dict[tuple[str, ...], object] = {
        ("model_provider",): name,
        ("model",): to.model,
        ("model_context_window",): to.window,
        ("model_auto_compact_token_limit",): to.window - to.max_output,
        # These tools are not plain functions. llama.cpp drops them, and ik_llama.cpp rejects the whole request.
        ("web_search",): "disabled",
        ("agents", "enabled"): False,
        ("features", "goals"): False,
        ("tools", "experimental_request_user_input", "enabled"): False,
    }
    providers = ClientFile(folder / "config.toml", {("model_providers", name): provider | key | timeout})
    files = [providers, ClientFile(folder / f"{name}.config.toml", profile)]
    return Settings(f"{to.url}/v1", f"codex --profile {name}", files, ca_variable="CODEX_CA_CERTIFICATE")


def _claude_code(to: Connection, environ: Environ) -> Settings:
    """In a file of its own: in settings.json, these would send every session to this server."""
    path = _place(environ, "CLAUDE_CONFIG_DIR", "~/.claude") / f"{to.name}.settings.json"
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET", "HAIKU"))]
    timeouts = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS")
    env = {
        "ANTHROPIC_BASE_URL": to.url,
        **dict.fromkeys(models, to.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.window),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(to.max_output),
        **dict.fromkeys(timeouts, str(to.timeout_s * 1000)),
        # These two timers can't be set long enough, so they are switched off.
        "API_FORCE_IDLE_TIMEOUT": "0",
        "CLAUDE_ENABLE_BYTE_WATCHDOG": "0",
        # That header starts the prompt, and when it changes the server reads everything again.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
    }
    entries: dict[tuple[str, ...], str] = {("env", variable): value for variable, value in env.items()}
    entries["apiKeyHelper",] = f"printenv {to.key_variable}" if to.key_variable else f"echo {_NO_KEY}"
    use = shlex.join(["claude", "--settings", str(path)])
    return Settings(to.url, use, [ClientFile(path, entries)], env | {"ANTHROPIC_AUTH_TOKEN": _key_reference(to)})


def _sdk(to: Connection, client: str, base_url: str, method: str) -> Settings:
    url_variable, key_variable = f"{client.upper()}_BASE_URL", f"{client.upper()}_API_KEY"
    call = f"{client}(timeout={to.timeout_s}).{method}(model={to.model!r}, max_tokens={to.max_output}, ...)"
    use = f'export {url_variable}={shlex.quote(base_url)}\nexport {key_variable}="{_key_reference(to)}"\n# {call}'
    env = {url_variable: base_url, key_variable: _key_reference(to)}
    return Settings(base_url, use, env=env, ca_variable="SSL_CERT_FILE")


CLIENTS: dict[str, Callable[[Connection, Environ], Settings]] = {
    "pi": _pi,
    "opencode": _opencode,
    "codex": _codex,
    "claude-code": _claude_code,
    "openai": lambda to, _: _sdk(to, "OpenAI", f"{to.url}/v1", "chat.completions.create"),
    "anthropic": lambda to, _: _sdk(to, "Anthropic", to.url, "messages.create"),
}


def _key_reference(to: Connection) -> str:
    return f"${{{to.key_variable}}}" if to.key_variable else _NO_KEY


def _place(environ: Environ, variable: str, default: str) -> Path:
    return Path(os.path.expanduser(environ.get(variable) or default)).absolute()

"""What each llama-server flag and variable is to a launcher: owned, harmless, secret, or a file.

A flag matches a set when any of its spellings is in it. One that is in no set binds a measurement,
so a flag that llama.cpp adds tomorrow is treated with care.
"""

import re
from collections.abc import Iterable

_RUNG = "Set it in the rung, as in 32768/92/q5_1+mtp."
_LOCAL = "Download the file, and name it in the profile."

# Flags that a profile must leave alone, with what to do instead.
OWNED_FLAGS = {
    **dict.fromkeys("-c --ctx-size -ncmoe --n-cpu-moe -cmoe --cpu-moe".split(), _RUNG),
    **dict.fromkeys("-ctk --cache-type-k -ctv --cache-type-v".split(), _RUNG),
    **dict.fromkeys("--spec-type --spec-draft-n-max --spec-default".split(), _RUNG),
    **dict.fromkeys(("-m", "--model"), "Set the profile's `model`."),
    "--host": "Set the profile's `host`, or pass --host to `glmlaunch serve`.",
    "--port": "Set the profile's `port`, or pass --port to `glmlaunch serve`.",
    **dict.fromkeys(("-fit", "--fit"), "Remove it: every launch has --fit off, so that it is the measured one."),
    **dict.fromkeys("-hf -hfr --hf-repo -hff --hf-file -mu --model-url -dr --docker-repo".split(), _LOCAL),
    **dict.fromkeys("-hfd -hfrd --hf-repo-draft --spec-draft-hf -mmu --mmproj-url -hfv --hf-repo-v".split(), _LOCAL),
    "--rpc": "Remove it: glmlaunch can't verify the builds and devices of other machines.",
    **dict.fromkeys(("--models-dir", "--models-preset"), "A profile serves one model, not a router."),
    **dict.fromkeys(
        "-h --help --usage --version --license --list-devices -cl --cache-list --completion-bash".split(),
        "Remove it: with this flag llama-server prints and exits.",
    ),
}
_PRESET = re.compile(r"--(fim|gpt-oss|vision|embd)-.*-(default|spec)")

OWNED_VARIABLES = {
    **{
        f"LLAMA_ARG_{name[2:].upper().replace('-', '_')}": hint
        for name, hint in OWNED_FLAGS.items()
        if name.startswith("--")
    },
    "XDG_CONFIG_HOME": "Remove it: it would let a llama.cpp config.ini change the launch.",
    "AIP_MODE": "Remove it: it overrides the port.",
    "LLAMA_SERVER_ROUTER_PORT": "Remove it: it makes the server a router's child.",
}

# Secret flags travel in these variables, since every user can read a command line.
SECRET_FLAGS = {
    "--api-key": "LLAMA_API_KEY",
    "-hft": "HF_TOKEN",
    "--hf-token": "HF_TOKEN",
    "--connect-code": "LLAMA_ARG_CONNECT_CODE",
    # MCP servers get their keys in this text, under any name.
    "--mcp-servers-json": "LLAMA_ARG_MCP_SERVERS_JSON",
}
_SECRET_VARIABLE = re.compile(
    r"(.*_)?((API)?KEYS?|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|CONNECT_CODE|MCP_SERVERS_JSON)|(HTTPS?|ALL)_PROXY",
    re.IGNORECASE,
)
URL_PASSWORD = re.compile(r"(?<=://)[^/\s@]{1,256}(?=@)")

ACCESS_FLAGS = frozenset("--host --port --reuse-port --api-key-file --ssl-key-file --ssl-cert-file".split())
LOG_FLAGS = frozenset(
    """--log-disable --log-file --log-colors --verbose --log-verbosity --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --log-jsonl --no-log-jsonl --log-prompts-dir""".split()
)
# Sampling defaults that end an answer early, and that no request can switch off.
CONSTRAINT_FLAGS = frozenset("--grammar --grammar-file --json-schema --json-schema-file --reverse-prompt".split())
HARMLESS_FLAGS = frozenset(
    """--api-prefix --alias --tags --timeout --metrics --props --slots --no-slots --slot-save-path --offline
    --sse-ping-interval --cors-origins --cors-methods --cors-headers --cors-credentials --no-cors-credentials
    --path --media-path --webui --no-webui --ui --no-ui --webui-config --ui-config --webui-config-file
    --ui-config-file --samplers --sampler-seq --seed --temp --top-k --top-p --min-p --top-nsigma
    --xtc-probability --xtc-threshold --typical --repeat-last-n --repeat-penalty --presence-penalty
    --frequency-penalty --dry-multiplier --dry-base --dry-allowed-length --dry-penalty-last-n
    --dry-sequence-breaker --adaptive-target --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat
    --mirostat-lr --mirostat-ent --logit-bias --jinja --no-jinja --chat-template --chat-template-file
    --chat-template-kwargs --reasoning --reasoning-format --reasoning-effort --reasoning-budget
    --reasoning-budget-message --reasoning-preserve --no-reasoning-preserve --prefill-assistant
    --no-prefill-assistant --mcp-servers-config""".split()
).union(ACCESS_FLAGS, LOG_FLAGS, CONSTRAINT_FLAGS, SECRET_FLAGS)

# Weights bind by their content, under these roles.
WEIGHT_FLAGS = {
    "--model": "model",
    "--model-draft": "draft model",
    "--mmproj": "projector",
    "--lora": "LoRA",
    "--lora-scaled": "LoRA",
    "--control-vector": "control vector",
    "--control-vector-scaled": "control vector",
    "--shard": "extra shard",
}
FOLDER_FLAGS = frozenset({"--slot-save-path", "--media-path", "--path"})
INPUT_PATH_FLAGS = FOLDER_FLAGS.union(
    """--chat-template-file --grammar-file --json-schema-file --mcp-servers-config --api-key-file --ssl-key-file
    --ssl-cert-file --webui-config-file --ui-config-file --lookup-cache-static""".split()
)
OUTPUT_PATH_FLAGS = frozenset({"--log-file", "--log-prompts-dir", "--lookup-cache-dynamic"})
PATH_FLAGS = frozenset(WEIGHT_FLAGS).union(INPUT_PATH_FLAGS, OUTPUT_PATH_FLAGS)

_INHERITED = re.compile(r"PATH|HOME|USER|LOGNAME|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|XDG_CACHE_HOME|LLAMA_API_KEY")
_HARMLESS_VARIABLE = re.compile(r"LD_LIBRARY_PATH|GGML_BACKEND_PATH|LLAMA_LOG_\w+|LLAMA_CACHE|CUDA_CACHE_\w+")
_INFLUENTIAL = re.compile(
    r"(LLAMA_ARG|LLAMA_SERVER|LLAMA_ATTN|LLAMA_MOE|LLAMA_GRAPH|GGML|OMP|GOMP|KMP|HSA|VK)_\w+|\w+_VISIBLE_DEVICES"
    r"|CUDA_(DEVICE_\w+|LAUNCH_BLOCKING|MODULE_LOADING|SCALE_LAUNCH_QUEUES|MPS_\w+)|(MKL|OPENBLAS)_NUM_THREADS"
    r"|LD_PRELOAD|LD_LIBRARY_PATH|AIP_MODE|ONEAPI_DEVICE_SELECTOR"
)


def owner_hint(names: Iterable[str]) -> str | None:
    """What to do instead, if glmlaunch itself sets or forbids this flag."""
    for name in names:
        if name in OWNED_FLAGS:
            return OWNED_FLAGS[name]
        if _PRESET.fullmatch(name):
            return f"It is a preset that downloads a model. {_LOCAL}"
    return None


def is_draft_flag(names: Iterable[str]) -> bool:
    return any(name.startswith("--spec-draft-") or name.endswith("-draft") for name in names)


def weight_role(names: Iterable[str]) -> str | None:
    return next((WEIGHT_FLAGS[name] for name in names if name in WEIGHT_FLAGS), None)


def split_paths(names: Iterable[str], value: str) -> list[tuple[str, str]]:
    """Each path in a flag's value with its `:SCALE` suffix, if any."""
    spellings = set(names)
    if spellings & {"--lora-scaled", "--control-vector-scaled"}:
        parts = (item.rpartition(":") for item in value.split(","))
        return [(path, colon + scale) if colon else (scale, "") for path, colon, scale in parts]
    if spellings & {"--lora", "--control-vector", "--shard"}:
        return [(item, "") for item in value.split(",")]
    return [(value, "")]


def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_VARIABLE.fullmatch(name))


def is_inherited(name: str) -> bool:
    """Whether the server gets this variable from glmlaunch's own environment."""
    return bool(_INHERITED.fullmatch(name))


def is_harmless_variable(name: str) -> bool:
    return is_inherited(name) or is_secret_variable(name) or bool(_HARMLESS_VARIABLE.fullmatch(name))


def is_influential(name: str) -> bool:
    """Whether this variable would have changed the launch, had it been passed on."""
    return bool(_INFLUENTIAL.fullmatch(name))

"""llama-server's flags: how it spells each setting, and what each flag is to a launcher."""

import re
from collections.abc import Iterable, Mapping

from glmlaunch.core.flags import Dialect, FlagSpec, FlagTable, Role, Setting

_SPELLINGS: dict[str, str] = {
    Setting.MODEL: "--model",
    Setting.DRAFT_MODEL: "--model-draft",
    Setting.PROJECTOR: "--mmproj",
    Setting.NO_PROJECTOR: "--no-mmproj",
    Setting.PROJECTOR_ON_CPU: "--no-mmproj-offload",
    Setting.HOST: "--host",
    Setting.PORT: "--port",
    Setting.ALIAS: "--alias",
    Setting.API_PREFIX: "--api-prefix",
    Setting.API_KEY: "--api-key",
    Setting.API_KEY_FILE: "--api-key-file",
    Setting.CERTIFICATE: "--ssl-cert-file",
    Setting.VERBOSITY: "--log-verbosity",
    Setting.LOG_FILE: "--log-file",
    Setting.CONTEXT: "--ctx-size",
    Setting.SLOTS: "--parallel",
    Setting.UNIFIED_KV: "--kv-unified",
    Setting.WINDOW_LIMIT: "--kv-unified-per-slot",
    Setting.PROMPT_CACHE: "--cache-ram",
    Setting.REUSE_PROMPT: "--cache-prompt",
    Setting.SLOT_FOLDER: "--slot-save-path",
    Setting.JINJA: "--jinja",
    Setting.TEMPLATE_FILE: "--chat-template-file",
    Setting.NO_PARSING: "--skip-chat-parsing",
    Setting.BATCH: "--batch-size",
    Setting.UBATCH: "--ubatch-size",
    Setting.FLASH_ATTENTION: "--flash-attn",
    Setting.FIT: "--fit",
    Setting.DEVICE: "--device",
    Setting.DRAFT_DEVICE: "--device-draft",
    Setting.WORKERS: "--rpc",
    Setting.GRAMMAR: "--grammar",
    Setting.GRAMMAR_FILE: "--grammar-file",
    Setting.GPU_LAYERS: "--n-gpu-layers",
    Setting.TENSOR_SPLIT: "--tensor-split",
    Setting.OVERRIDE_TENSOR: "--override-tensor",
    Setting.LOAD_MODE: "--load-mode",
    Setting.NO_MMAP: "--no-mmap",
    Setting.LOCK_MEMORY: "--mlock",
    Setting.THREADS: "--threads",
    Setting.BATCH_THREADS: "--threads-batch",
    Setting.EXPERT_CACHE: "--moe-cache-mib",
    Setting.EXPERT_CACHE_CPU_SHARE: "--moe-cache-cpu-share",
    Setting.DRAFT_THRESHOLD: "--spec-draft-p-min",
    Setting.DRAFT_K_TYPE: "--spec-draft-type-k",
    Setting.DRAFT_V_TYPE: "--spec-draft-type-v",
    Setting.NGRAM_MATCH: "--spec-ngram-mod-n-match",
    Setting.NGRAM_SHORTEST_DRAFT: "--spec-ngram-mod-n-min",
    Setting.NGRAM_LONGEST_DRAFT: "--spec-ngram-mod-n-max",
    Setting.FIT_HEADROOM: "--fit-target",
    Setting.SPLIT_MODE: "--split-mode",
    Setting.MAIN_GPU: "--main-gpu",
    Setting.IDLE_SLEEP: "--sleep-idle-seconds",
    Setting.METRICS: "--metrics",
    Setting.NO_SLOTS_ROUTE: "--no-slots",
    Setting.PRIORITY: "--prio",
    Setting.BATCH_PRIORITY: "--prio-batch",
    Setting.CHECKPOINTS: "--ctx-checkpoints",
    Setting.EMBEDDINGS: "--embeddings",
    Setting.RERANKING: "--reranking",
    Setting.POOLING: "--pooling",
    Setting.ROUTER_PRESET: "--models-preset",
    Setting.ROUTER_LIMIT: "--models-max",
}

# How a variant's settings are shown in a table.
SHORT_NAMES = {
    "--ubatch-size": "ub", "--batch-size": "b", "--threads": "t", "--threads-batch": "tb", "--load-mode": "lm",
    "--moe-cache-mib": "cache", "--moe-cache-cpu-share": "share", "--spec-draft-p-min": "p-min", "--gpu-layers": "ngl",
    "--spec-draft-type-k": "ctkd", "--spec-draft-type-v": "ctvd", "--override-tensor": "ot", "--tensor-split": "ts",
    "--run-time-repack": "rtr", "--attention-max-batch": "amb", "--mla-use": "mla", "--draft-p-min": "p-min",
    "--cache-type-k-draft": "ctkd", "--cache-type-v-draft": "ctvd",
    "--spec-ngram-mod-n-match": "match", "--spec-ngram-mod-n-min": "min", "--spec-ngram-mod-n-max": "max",
    "--flash-attn": "fa", "GGML_OP_OFFLOAD_MIN_BATCH": "offload",
}  # fmt: skip

# What replaced the flags that newer builds reject.
REPLACEMENTS = {
    "--no-mmap": "--load-mode none",
    "--mmap": "--load-mode mmap",
    "--mlock": "--load-mode mmap+mlock",
    "--direct-io": "--load-mode dio",
    "-dio": "--load-mode dio",
    "--draft": "the number in the rung, as in +mtp3",
    "--draft-n": "the number in the rung, as in +mtp3",
    "--draft-max": "the number in the rung, as in +mtp3",
    "--draft-min": "--spec-draft-n-min",
    "--draft-n-min": "--spec-draft-n-min",
}

IN_THE_RUNG = "Set it in the rung, as in 32768/92/q5_1+mtp."
_LOCAL = "Download the file, and name it in the profile."

# Flags that a profile must leave alone, with what to do instead.
_OWNED = {
    **dict.fromkeys("-c --ctx-size -ncmoe --n-cpu-moe -cmoe --cpu-moe".split(), IN_THE_RUNG),
    **dict.fromkeys("-ctk --cache-type-k -ctv --cache-type-v".split(), IN_THE_RUNG),
    **dict.fromkeys("--spec-type --spec-draft-n-max --spec-default".split(), IN_THE_RUNG),
    **dict.fromkeys(("-m", "--model"), "Set the profile's `model`."),
    "--host": "Set the profile's `host`, or pass --host to `glmlaunch serve`.",
    "--port": "Set the profile's `port`, or pass --port to `glmlaunch serve`.",
    **dict.fromkeys(("-fit", "--fit"), "Remove it: it places tensors by what is free, so launches would differ."),
    **dict.fromkeys("-hf -hfr --hf-repo -hff --hf-file -mu --model-url -dr --docker-repo".split(), _LOCAL),
    **dict.fromkeys("-hfd -hfrd --hf-repo-draft --spec-draft-hf -mmu --mmproj-url -hfv --hf-repo-v".split(), _LOCAL),
    "--rpc": 'List them in the profile, as in workers = ["10.0.0.2:50052"].',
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
        for name, hint in _OWNED.items()
        if name.startswith("--")
    },
    "XDG_CONFIG_HOME": "Remove it: it would let a llama.cpp config.ini change the launch.",
    "AIP_MODE": "Remove it: it overrides the port.",
    "LLAMA_SERVER_ROUTER_PORT": "Remove it: it makes the server a router's child.",
}

# With the variable that each travels in.
SECRET_FLAGS = {
    "--api-key": "LLAMA_API_KEY",
    "-hft": "HF_TOKEN",
    "--hf-token": "HF_TOKEN",
    "--connect-code": "LLAMA_ARG_CONNECT_CODE",
    # MCP servers get their keys in this text, under any name.
    "--mcp-servers-json": "LLAMA_ARG_MCP_SERVERS_JSON",
}

_ACCESS = frozenset("--host --port --reuse-port --api-key-file --ssl-key-file --ssl-cert-file".split())
_LOG = frozenset(
    """--log-disable --log-file --log-colors --verbose --log-verbosity --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --log-jsonl --no-log-jsonl --log-prompts-dir""".split()
)
_CONSTRAINT = frozenset(
    "--grammar --grammar-file --json-schema --json-schema-file --reverse-prompt --n-predict --ignore-eos".split()
)
_HARMLESS = frozenset(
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
    --no-prefill-assistant --mcp-servers-config --threads-http --skip-chat-parsing --no-skip-chat-parsing --special
    --ui-mcp-proxy --no-ui-mcp-proxy --webui-mcp-proxy --no-webui-mcp-proxy --ui-mcp-proxy-allow-private-urls
    --allow-unauthenticated-tools --fit-target --fit-ctx --cache-ram""".split()
).union(_ACCESS, _LOG, _CONSTRAINT, SECRET_FLAGS)

# Weights bind by their content, under these roles.
_WEIGHT = {
    "--model": "model",
    "--model-draft": "draft model",
    "--mmproj": "projector",
    "--lora": "LoRA",
    "--lora-scaled": "LoRA",
    "--control-vector": "control vector",
    "--control-vector-scaled": "control vector",
    "--shard": "extra shard",
    "--ple": "extra shard",
}
_ORDERED = {
    **dict.fromkeys(("--rope-scale", "--rope-freq-scale"), "the RoPE scale"),
    **dict.fromkeys(("--pooling", "--reranking"), "the pooling"),
    **dict.fromkeys(("--override-tensor", "--n-cpu-ffn"), "the placement"),
    **dict.fromkeys(("--override-tensor-draft", "--cpu-moe-draft", "--n-cpu-moe-draft"), "the draft's placement"),
    **dict.fromkeys(("--mmproj-offload", "--no-mmproj-offload", "--mmproj-device"), "the projector's device"),
}
# A flag has a role when any of its spellings is listed for it.
_ROLES: dict[Role, Iterable[str]] = {
    Role.OWNED: _OWNED,
    Role.HARMLESS: _HARMLESS,
    Role.SECRET: SECRET_FLAGS,
    Role.FREE_TEXT: ["--webui-config", "--ui-config"],
    Role.ACCESS: _ACCESS,
    Role.UNPUBLISHED: [*_ACCESS, *SECRET_FLAGS, "--cors-origins", "--api-prefix"],
    Role.LOG: _LOG,
    Role.CONSTRAINT: _CONSTRAINT,
    Role.STRETCHES: ["--override-kv", "--rope-scale", "--rope-freq-scale"],
    Role.SPEED_ONLY: """--threads --threads-batch --threads-draft --threads-batch-draft --cpu-mask --cpu-range
        --cpu-strict --cpu-mask-batch --cpu-range-batch --cpu-strict-batch --prio --prio-batch --poll --poll-batch
        --numa --batch-size --ubatch-size --flash-attn --load-mode --lazy-mode --mmap --no-mmap --mlock --direct-io
        --no-direct-io --repack --no-repack --no-host --device --n-gpu-layers --override-tensor --tensor-split
        --split-mode --main-gpu --n-cpu-ffn --moe-cache-mib --moe-cache-cpu-share --op-offload --no-op-offload
        --kv-offload --no-kv-offload --swa-full --cache-ram --ctx-checkpoints --warmup --no-warmup --parallel
        --kv-unified --no-kv-unified --spec-draft-p-min --spec-draft-n-min --spec-draft-n-ubatch --spec-draft-type-k
        --spec-draft-type-v --device-draft --n-gpu-layers-draft --model-draft --spec-ngram-simple-size-n
        --spec-ngram-simple-size-m --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match""".split(),
    Role.CHANGES_MODEL: """--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx
        --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv --lora --lora-scaled
        --lora-init-without-apply --control-vector --control-vector-scaled --control-vector-layer-range""".split(),
    Role.ORDERED: _ORDERED,
    Role.TOOLS: "--tools --agent --ui-mcp-proxy --mcp-servers-config --mcp-servers-json".split(),
    Role.TEMPLATE: """--jinja --no-jinja --chat-template --chat-template-file --chat-template-kwargs --reasoning
        --reasoning-format --reasoning-preserve --no-reasoning-preserve --skip-chat-parsing""".split(),
    Role.PROMPT_CACHE: """--cache-ram --cache-prompt --no-cache-prompt --cache-reuse --cache-idle-slots
        --no-cache-idle-slots --ctx-checkpoints --slot-prompt-similarity""".split(),
    Role.JSON_FILE: "--json-schema-file --mcp-servers-config --webui-config-file --ui-config-file".split(),
    Role.WEIGHTS: _WEIGHT,
    Role.INPUT_FILE: """--chat-template-file --grammar-file --json-schema-file --mcp-servers-config --api-key-file
        --ssl-key-file --ssl-cert-file --webui-config-file --ui-config-file --lookup-cache-static""".split(),
    Role.INPUT_FOLDER: ["--slot-save-path", "--media-path", "--path"],
    Role.OUTPUT_FILE: ["--log-file", "--lookup-cache-dynamic", "-lcd"],
    Role.OUTPUT_FOLDER: ["--slot-save-path", "--log-prompts-dir"],
    Role.PATH_LIST: ["--lora", "--lora-scaled", "--control-vector", "--control-vector-scaled", "--shard"],
    Role.COMMA_LIST: """--override-tensor --override-tensor-draft --override-kv --lora --lora-scaled --control-vector
        --control-vector-scaled --shard --tags""".split(),
    Role.SCALED: ["--lora-scaled", "--control-vector-scaled"],
}


def roles_by_name(roles: Mapping[Role, Iterable[str]]) -> dict[str, Role]:
    by_name: dict[str, Role] = {}
    for role, names in roles.items():
        for name in names:
            by_name[name] = by_name.get(name, Role.NONE) | role
    return by_name


_ROLE_BY_NAME = roles_by_name(_ROLES)
_DETAILS = _WEIGHT | SECRET_FLAGS | _OWNED | _ORDERED


def _classify(spec: FlagSpec) -> FlagSpec:
    role, detail = Role.NONE, ""
    for name in spec.names:
        if name in _ROLE_BY_NAME:
            role, detail = role | _ROLE_BY_NAME[name], detail or _DETAILS.get(name, "")
        if name.startswith("--spec-draft-") or name.endswith("-draft"):
            role |= Role.DRAFT | Role.SPECULATION
        elif name.startswith(("--spec-", "--no-spec-", "--lookup-cache-")):
            role |= Role.SPECULATION
        elif _PRESET.fullmatch(name):
            role, detail = role | Role.OWNED, f"It is a preset that downloads a model. {_LOCAL}"
    return spec._replace(role=role, detail=detail) if role else spec


DIALECT = Dialect("llama.cpp", _SPELLINGS, _classify, REPLACEMENTS, OWNED_VARIABLES)


def flag_table(specs: Iterable[FlagSpec]) -> FlagTable:
    return FlagTable(specs, DIALECT)

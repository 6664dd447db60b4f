"""ik_llama.cpp's flags: where their spellings and roles differ from those of llama.cpp, which it forked in 2024."""

import re
from collections.abc import Iterable

from glmlaunch.core.flags import Dialect, FlagSpec, FlagTable, Role, Setting
from glmlaunch.engine.llamacpp import flags as upstream

NAME = "ik_llama.cpp"

# It has flags of these names too, but its --fit is bare and off unless passed, and its RPC is another protocol.
# It reuses a prompt unless a request says otherwise, and has no flag for that.
_LACKED = (Setting.FIT, Setting.WORKERS, Setting.REUSE_PROMPT)
_SPELLINGS = {setting: name for setting, name in upstream.DIALECT.spellings.items() if setting not in _LACKED}
_SPELLINGS |= {
    Setting.VERBOSITY: "--verbosity",
    Setting.GPU_LAYERS: "--gpu-layers",
    Setting.DRAFT_THRESHOLD: "--draft-p-min",
    Setting.DRAFT_K_TYPE: "--cache-type-k-draft",
    Setting.DRAFT_V_TYPE: "--cache-type-v-draft",
    Setting.NO_MMAP: "--no-mmap",
    Setting.HUGE_PAGES: "--transparent-huge-pages",
    Setting.RUN_TIME_REPACK: "--run-time-repack",
    Setting.NGRAM_MATCH: "--spec-ngram-size-n",
    Setting.NGRAM_SHORTEST_DRAFT: "--spec-ngram-n-min",
    Setting.NGRAM_LONGEST_DRAFT: "--spec-ngram-n-max",
}

# With any of these it copies the weights into RAM, where it would map them.
COPYING = ("--no-mmap", "--run-time-repack", "--merge-up-gate-experts", "--merge-qkv", "--transparent-huge-pages")
# Without this variable it also copies them once any tensor is moved to the CPU, and a CUDA build locks the copy.
NO_PINNING = "GGML_CUDA_NO_PINNED"

# Newer builds take these only inside --spec-type, under these keys. A profile keeps the flag for both.
STAGE_KEYS = {
    "--draft-p-min": "p_min",
    "--draft-min": "n_min",
    "--spec-ngram-size-n": "ngram_size_n",
    "--spec-ngram-size-m": "ngram_size_m",
    "--spec-ngram-min-hits": "ngram_min_hits",
}
# No build has flags of its own for the length of an n-gram draft. A profile has these, and they become the keys.
NGRAM_LENGTH_KEYS = {"--spec-ngram-n-min": "n_min", "--spec-ngram-n-max": "n_max"}

# Its help does not name its variables.
VARIABLES = {
    "--model": "MODEL", "--model-url": "MODEL_URL", "--alias": "MODEL_ALIAS", "--hf-repo": "HF_REPO",
    "--hf-file": "HF_FILE", "--threads": "THREADS", "--ctx-size": "CTX_SIZE", "--parallel": "N_PARALLEL",
    "--batch-size": "BATCH", "--ubatch-size": "UBATCH", "--gpu-layers": "N_GPU_LAYERS",
    "--threads-http": "THREADS_HTTP", "--chat-template": "CHAT_TEMPLATE", "--predict": "N_PREDICT",
    "--metrics": "ENDPOINT_METRICS", "--embeddings": "EMBEDDINGS", "--flash-attn": "FLASH_ATTN",
    "--defrag-thold": "DEFRAG_THOLD", "--cont-batching": "CONT_BATCHING", "--host": "HOST", "--port": "PORT",
    "--cache-type-k": "CACHE_TYPE_K", "--cache-type-v": "CACHE_TYPE_V", "--mlock": "MLOCK",
    "--k-cache-hadamard": "K_CACHE_HADAMARD", "--v-cache-hadamard": "V_CACHE_HADAMARD",
}  # fmt: skip

_ON_BY_DEFAULT = "nothing in its place: that is now the default"
_REPLACEMENTS = dict.fromkeys(("-fmoe", "--fused-moe", "-ooae", "--offload-only-active-experts"), _ON_BY_DEFAULT)

_OWNED = {
    **dict.fromkeys("--multi-token-prediction --no-multi-token-prediction --draft-max".split(), upstream.IN_THE_RUNG),
    "--spec-autotune": "Remove it: it changes the draft length as it runs. `glmlaunch tune` finds a good one.",
    "--dry-run": "Remove it: the server would answer without its weights. `glmlaunch plan` makes a dry run.",
    "--draft-params": "Use the draft's own flags, such as --model-draft, so that its files can be verified.",
    "--rpc": f"Remove it: glmlaunch can't verify {NAME}'s workers.",
}
_LOG = "--verbosity --minilog --log-format --log-enable --log-new --log-append --log-test --logdir".split()
_ROLES: dict[Role, Iterable[str]] = {
    Role.OWNED: _OWNED,
    Role.LOG: _LOG,
    Role.HARMLESS: _LOG
    + """--tfs --top-n-sigma --sampling-seq --penalize-nl --adaptive-updt-w-cur --reasoning-tokens --peg --send-done
        --parallel-tool-calls --skip-chat-parsing --slot-prompt-similarity --sql-save-file --context-shift
        --no-context-shift""".split(),
    Role.TEMPLATE: ["--peg", "--parallel-tool-calls"],
    Role.PROMPT_CACHE: """--cache-ram-similarity --cache-ram-n-min --ctx-checkpoints-interval --reasoning-tokens
        --ctx-checkpoints-tolerance --ctx-checkpoints-eviction""".split(),
    Role.DRAFT | Role.SPECULATION: ["--draft-p-min", "--draft-min", "--draft-max", "--mtp-requantize-output-tensor"],
    Role.SPECULATION: ["--multi-token-prediction"],
    Role.SPEED_ONLY: """--gpu-layers --run-time-repack --mla-use --attention-max-batch --no-flash-attn --no-fused-moe
        --no-fused-up-gate --no-fused-mul-multiadd --graph-reuse --no-graph-reuse --merge-qkv --merge-up-gate-experts
        --split-mode-graph-scheduling --scheduler-async --max-gpu --offload-policy --no-offload-only-active-experts
        --cuda-params --transparent-huge-pages --defer-experts --prefetch-experts --draft-p-min --draft-min
        --cache-type-k-draft --cache-type-v-draft --gpu-layers-draft --spec-ngram-size-n --spec-ngram-size-m
        --spec-ngram-min-hits --spec-ngram-n-min --spec-ngram-n-max --draft-max""".split(),
    Role.CHANGES_MODEL: ["--smart-expert-reduction", "--grouped-expert-routing", "--dsa-top-k"],
    Role.INPUT_FILE: ["--system-prompt-file", "--banned-string-file", "--expiring-logit-bias-file"],
    Role.OUTPUT_FILE: ["--sql-save-file"],
    Role.OUTPUT_FOLDER: ["--logdir"],
}
_ROLE_BY_NAME = upstream.roles_by_name(_ROLES)

# The fork reads no LLAMA_API_KEY, and would serve everyone. A shell hands it the keys as a file that only the
# server has open, and is then replaced by it, so no key is ever on a command line or a disk.
_KEY_SHIM = (
    "/bin/sh",
    "-c",
    'set -f; IFS=,; exec "$@" --api-key-file /dev/fd/9 9<<END\n$(printf "%s\\n" $LLAMA_API_KEY)\nEND',
    "sh",
)


# Words that no build of llama.cpp ever took.
_ITS_OWN = re.compile(
    r"-(mla|amb|rtr|ser|fmoe|no-fmoe|no-fug|no-mmad|ger|gr|mqkv|muge|khad|vhad|smgs|smf16|smf32|sas|grt|ooae|no-ooae"
    r"|thp|cuda|mtp|no-mtp|dsa)|--(mla-use|attention-max-batch|run-time-repack|smart-expert-reduction|fused-moe"
    r"|no-fused-.*|merge-qkv|merge-up-gate-experts|[kv]-cache-hadamard|multi-token-prediction|cuda-params"
    r"|fit-margin|max-gpu|graph-reuse|defer-experts)|[a-z0-9-]+:(n_max|n_min|p_min|ngram_\w+)=.*"
)
_ITS_NAME = re.compile(r"\bik[_-]llama", re.IGNORECASE)


def is_its_command(program: str, words: Iterable[str]) -> bool:
    """`program` is a binary's path or a container's image."""
    return bool(_ITS_NAME.search(program)) or any(map(_ITS_OWN.fullmatch, words))


def _classify(spec: FlagSpec) -> FlagSpec:
    spec = upstream.DIALECT.classify(spec)
    # A flag of the fork takes one path, and a scale is its second value.
    role, detail = spec.role & ~(Role.PATH_LIST | Role.SCALED), spec.detail
    for name in spec.names:
        role, detail = role | _ROLE_BY_NAME.get(name, Role.NONE), _OWNED.get(name, detail)
    if {"--spec-type", "--draft-max"}.intersection(spec.names):
        role = role & ~Role.OWNED | Role.ASSEMBLED
    return spec._replace(role=role, detail=detail)


_DIALECT = Dialect(NAME, _SPELLINGS, _classify, _REPLACEMENTS, upstream.OWNED_VARIABLES, _KEY_SHIM)


def flag_table(specs: Iterable[FlagSpec]) -> FlagTable:
    listed = list(specs)
    taken = {name for spec in listed for name in spec.names}
    added = (FlagSpec((name,), 1, "N") for name in STAGE_KEYS | NGRAM_LENGTH_KEYS if name not in taken)
    return FlagTable([*listed, *added], _DIALECT)

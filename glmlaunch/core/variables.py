"""What a variable is to a launch: inherited, a setting, or one that can change without a new probe."""

import re

API_KEY, API_KEY_FILE = "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"

_INHERITED = re.compile(rf"PATH|HOME|USER|LOGNAME|TZ|TMPDIR|LANG|LANGUAGE|LC_\w+|XDG_CACHE_HOME|{API_KEY}")
# The families that the server, its back ends, their drivers and the loader read.
_SETTING = re.compile(
    r"(LLAMA|GGML|MTMD|CUDA|CUBLAS|NCCL|NVIDIA|HIP|HSA|ROCR|ROCM|ROCBLAS|AMD|RADV|MESA|ANV|VK|SYCL|ONEAPI|ZES?"
    r"|OMP|GOMP|KMP|MKL|OPENBLAS|BLIS|MALLOC|LD|XDG)_\w+|\w+_VISIBLE_DEVICES|GLIBC_TUNABLES|GPU_MAX_HW_QUEUES"
)
# JSON that can hold anything.
_FREE_TEXT = re.compile(r"LLAMA_ARG_(WEB)?UI_CONFIG")
_HARMLESS = re.compile(
    rf"{API_KEY_FILE}|LD_LIBRARY_PATH|GGML_BACKEND_PATH|LLAMA_LOG_\w+|LLAMA_CACHE|CUDA_CACHE_\w+|MESA_SHADER_CACHE_(DIR|MAX_SIZE)"
    # These are for downloads, which a launch never makes.
    r"|HF_HOME|(HF|HUGGINGFACE)_HUB_(CACHE|OFFLINE)|(HF|MODEL)_ENDPOINT|NO_PROXY|no_proxy|SSL_CERT_(FILE|DIR)"
)
_SPEED_ONLY = re.compile(r"GGML_OP_OFFLOAD_MIN_BATCH|GGML_CUDA_(DISABLE_GRAPHS|GRAPH_OPT|NO_PINNED)|(OMP|GOMP|KMP)_\w+")
# These pick the libraries or the devices, which all launches of a profile share.
_GPU_CHOICE = re.compile(r"\w+(?<!NVIDIA)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|ONEAPI_DEVICE_SELECTOR")
_PROFILE_WIDE = re.compile(rf"LD_\w+|\w+_VISIBLE_DEVICES|{_GPU_CHOICE.pattern}|LLAMA_ARG_\w+")
_INFLUENTIAL = re.compile(
    r"(LLAMA_ARG|LLAMA_SERVER|LLAMA_ATTN|LLAMA_MOE|LLAMA_GRAPH|GGML|OMP|GOMP|KMP|HSA|VK)_\w+|\w+_VISIBLE_DEVICES"
    r"|CUDA_(DEVICE_\w+|LAUNCH_BLOCKING|MODULE_LOADING|SCALE_LAUNCH_QUEUES|MPS_\w+)|(MKL|OPENBLAS)_NUM_THREADS"
    r"|LD_PRELOAD|LD_LIBRARY_PATH|AIP_MODE|ONEAPI_DEVICE_SELECTOR"
)


def is_inherited(name: str) -> bool:
    """Whether the server gets this variable from glmlaunch's own environment."""
    return bool(_INHERITED.fullmatch(name))


def is_harmless(name: str) -> bool:
    """Whether it can change without a new probe."""
    return is_inherited(name) or bool(_HARMLESS.fullmatch(name))


def is_setting(name: str) -> bool:
    return is_harmless(name) or (bool(_SETTING.fullmatch(name)) and not _FREE_TEXT.fullmatch(name))


def picks_gpus(name: str) -> bool:
    """NVIDIA_VISIBLE_DEVICES is not among these: it is for a container's runtime, and not for the server."""
    return bool(_GPU_CHOICE.fullmatch(name))


def is_influential(name: str) -> bool:
    """Whether this variable would have changed the launch, had it been passed on."""
    return bool(_INFLUENTIAL.fullmatch(name)) and name != API_KEY_FILE


def is_speed_only(name: str) -> bool:
    """Whether it leaves the model's output alone but for rounding."""
    return bool(_SPEED_ONLY.fullmatch(name))


def can_vary(name: str) -> bool:
    """Whether a variant can set it."""
    return is_setting(name) and not (is_harmless(name) or _PROFILE_WIDE.fullmatch(name))

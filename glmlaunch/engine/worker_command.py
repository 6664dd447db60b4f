"""How `ggml-rpc-server` is started."""

PROGRAM = "ggml-rpc-server"
DEFAULT_PORT = 50052
# It keeps its tensors in `rpc` below this folder.
CACHE_VARIABLE = "LLAMA_CACHE"


def worker_argv(binary: str, host: str, port: int, devices: str | None, threads: int | None) -> list[str]:
    argv = [binary, "--host", host, "--port", str(port), "--cache"]
    if devices:
        argv += ["--device", devices]
    if threads:
        argv += ["--threads", str(threads)]
    return argv

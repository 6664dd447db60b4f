"""Two questions that llama-server has no flag for, put to the build's own libraries.

They are asked in a process of their own, which runs this file, since a driver can crash it. A static build has no
libraries, and then there is no answer.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

_TIMEOUT_S = 120
_INTEGRATED_GPU = 2
_ANSWER = "\nanswer: "


def device_facts(linked: Mapping[str, str], executable: str, env: Mapping[str, str]) -> dict[str, list[Any]]:
    """By device: whether it is integrated, and its PCI address if it has one."""
    answer, _ = _ask(linked, "libggml.", env, "devices", os.path.dirname(executable))
    return dict(answer or {})


def grammar_problem(linked: Mapping[str, str], env: Mapping[str, str], grammar: str) -> str | None:
    """The server takes any grammar, and then fails every request."""
    is_valid, log = _ask(linked, "libllama.", env, "grammar", grammar)
    # A token such as <think> can be parsed only with the model's vocabulary.
    if is_valid is not False or "no vocab" in log:
        return None
    return next((line.strip()[:200] for line in log.splitlines() if line.strip()), "it does not parse")


def _ask(linked: Mapping[str, str], library: str, env: Mapping[str, str], question: str, about: str) -> tuple[Any, str]:
    path = next((path for name, path in linked.items() if name.startswith(library)), None)
    if path is None:
        return None, ""
    logging.getLogger(__name__).debug("ask %s about its %s, in a child process", path, question)
    # The executable's own search path is not this process's.
    folders = [os.path.dirname(path), *filter(None, [env.get("LD_LIBRARY_PATH")])]
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", __file__],
            input=json.dumps([question, path, about]),
            env={**env, "LD_LIBRARY_PATH": ":".join(folders)},
            cwd="/",
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
        return json.loads(done.stdout.rpartition(_ANSWER)[2]), done.stderr
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return None, ""


def _devices(path: str, folder: str) -> dict[str, tuple[bool, str | None]]:
    import ctypes

    class Properties(ctypes.Structure):
        _fields_ = (
            ("name", ctypes.c_char_p),
            ("description", ctypes.c_char_p),
            ("memory", ctypes.c_size_t * 2),
            ("type", ctypes.c_int),
            ("pci", ctypes.c_char_p),
            ("rest", ctypes.c_char * 256),
        )

    # Global, since a back end may count on symbols that the server has loaded.
    ggml = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    ggml.ggml_backend_load_all_from_path(os.fsencode(folder))
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    found = {}
    for index in range(ggml.ggml_backend_dev_count()):
        device, its = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index))), Properties()
        ggml.ggml_backend_dev_get_props(device, ctypes.byref(its))
        found[its.name.decode()] = its.type == _INTEGRATED_GPU, its.pci and its.pci.decode()
    return found


def _parses(path: str, grammar: str) -> bool:
    import ctypes

    parse = ctypes.CDLL(path).llama_sampler_init_grammar
    parse.restype = ctypes.c_void_p
    return bool(parse(None, os.fsencode(grammar), b"root"))


if __name__ == "__main__":
    _question, *_arguments = json.load(sys.stdin)
    _answer = _devices(*_arguments) if _question == "devices" else _parses(*_arguments)
    os.write(1, f"{_ANSWER}{json.dumps(_answer)}".encode())
    os._exit(0)

"""A wrapper that gives a real server a fault which no real build here has.

The fault is named in a file, so that it can come and go while the setup stays the same. A pinned copy never has it.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
GARBAGE = 300


def wrapper(box):
    """For the top of a profile."""
    return f"wrapper = {json.dumps([sys.executable, __file__, str(box.path / 'fault')])}"


def set_fault(box, *words):
    """`swap MODEL` runs other weights, `flags ...` adds flags, and any other word names a method of `Faults`."""
    (box.path / "fault").write_text(json.dumps(list(map(str, words))))


def is_pinned(argv):
    return "/builds/" in argv[0]


class Faults:
    """Each method sees one answer of /completion."""

    def __init__(self, server, *arguments):
        self.server, self.arguments, self.is_pinned = server, arguments, is_pinned(server.args)
        self.prompts, self.longest, self.leaked = set(), 0, []

    def empty(self, body, answer):
        answer.clear()

    def error_body(self, body, answer):
        answer.clear()
        answer["error"] = {"message": "out of ideas"}

    def no_tokens(self, body, answer):
        answer.update(tokens=[], content="", completion_probabilities=[])

    def nan_timings(self, body, answer):
        answer.get("timings", {}).update(predicted_ms=None)

    def no_probabilities(self, body, answer):
        answer.pop("completion_probabilities", None)

    def garbage_after_a_long_prompt(self, body, answer):
        if len(body["prompt"]) < self.longest / 2 and self.longest > 400 and answer.get("tokens"):
            answer["tokens"] = [GARBAGE + n for n in range(len(answer["tokens"]))]
            answer.pop("completion_probabilities", None)
        self.longest = max(self.longest, len(body["prompt"]))

    def slow(self, body, answer):
        """A token takes about a millisecond, however busy the machine is, times the factor in the named phase."""
        for phase in ("prompt", "predicted") if "timings" in answer else ():
            factor = float(self.arguments[1]) if self.arguments[0] == phase and not self.is_pinned else 1
            answer["timings"][f"{phase}_ms"] = answer["timings"][f"{phase}_n"] * factor * random.uniform(0.99, 1.01)

    def dies_after_40_prompts(self, body, answer):
        self.prompts.add(tuple(body["prompt"][:8]))
        if len(self.prompts) > 40:
            print("terminate called after throwing an instance of 'std::bad_alloc'", flush=True)
            self.server.kill()
            os.abort()

    def leak(self, body, answer):
        self.leaked.append(os.urandom(2**20))


def main(fault_file, *argv):
    argv, fault = list(argv), Path(fault_file)
    name, *arguments = json.loads(fault.read_text()) if fault.exists() else [None]
    if name is None or (is_pinned(argv) and name != "slow") or "--port" not in argv:
        os.execv(argv[0], argv)
    if name == "swap":
        argv[argv.index("--model") + 1] = arguments[0]
        os.execv(argv[0], argv)
    if name == "flags":
        os.execv(argv[0], argv + arguments)
    sys.path.insert(0, str(CHECKOUT))
    from glmlaunch.host.ports import free_port
    from tests.audit.proxy import Proxy

    at, inner = argv.index("--port") + 1, free_port()
    outer, argv[at] = int(argv[at]), str(inner)
    server = subprocess.Popen(argv)
    spoil = getattr(Faults(server, *arguments), name)
    Proxy(f"http://127.0.0.1:{inner}", None, lambda call, it: call.completes and spoil(call.body, it), outer)
    sys.exit(server.wait())


if __name__ == "__main__":
    main(*sys.argv[1:])

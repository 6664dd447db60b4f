"""Thirty random faults on a real server, and how many end with one answering. An argument is the seed.

Between the faults come healthy cases that look like one, and each that ends or blames the server is a false alarm.
The loop below stands in for the unit: it starts `serve`, `wait` and `watch`, and does so again when the server ends.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.harness import Targets, scratch_box
from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.client import Client, RequestFailed
from glmlaunch.service.runs.ledger import FAULTS as BLAMED
from tests.support import shim
from tests.support.card import CARD_MIB, LARGE, SharedCard

ROUNDS, HEALTHY_ROUNDS = 30, 2
STALL_S, PATIENCE_S = 3, 60
FAULTS = ("kill", "stop", "busy card", "spin")
PROMPT = [300 + index % 200 for index in range(2000)]


class Service:
    """The server, its watcher, and the rung that answers, if one does."""

    def __init__(self, box, watchers_variables=None):
        self.box, self.watcher, self.rung = box, None, None
        self.client = Client(f"http://127.0.0.1:{box.port}")
        self.server = box.start("serve", "--wait", PATIENCE_S, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        ready = box.run("wait", "--pid", self.server.pid, "--timeout", PATIENCE_S, "--json", code=None)
        if not ready.code:
            self.watcher = box.start("watch", "--pid", self.server.pid, "--stall", STALL_S, env=watchers_variables)
            self.watcher.stderr.readline()
            self.rung = ready.json["rung"] if len(self.client.complete("Hello", 4).tokens) == 4 else None

    def ask_in_background(self, prompt, tokens):
        answer = ThreadPoolExecutor(1).submit(self.client.complete, prompt, tokens)
        time.sleep(0.3)
        return answer

    def await_end(self):
        for process in filter(None, (self.watcher, self.server)):
            process.wait(PATIENCE_S)


def cause(service, card, fault):
    card.leave(card.large_mib - 1 if fault == "busy card" else CARD_MIB)
    if fault == "spin":
        shim.switch(service.box, "spin")
        service.ask_in_background("Hello", 4)
    else:
        # A card matters only to a start, so the server is restarted in the orderly way.
        service.server.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}.get(fault, signal.SIGTERM))
    service.await_end()
    shim.switch(service.box, "spin", on=False)


def slow_save(service):
    service.client.complete(PROMPT[:150], 1, cache_prompt=True)
    shim.switch(service.box, "slow-disk")
    try:
        service.client.post("/slots/0?action=save", {"filename": "slot"})
    finally:
        shim.switch(service.box, "slow-disk", on=False)


def suspend(service):
    answer = service.ask_in_background(PROMPT, 200)
    for number, seconds in ((signal.SIGSTOP, 3 * STALL_S), (signal.SIGCONT, 0)):
        for process in (service.watcher, service.server):
            process.send_signal(number)
        time.sleep(seconds)
    answer.result()


def starved(service):
    cpu = {min(os.sched_getaffinity(0))}
    for thread in map(int, os.listdir(f"/proc/{service.server.pid}/task")):
        os.sched_setaffinity(thread, cpu)
        os.setpriority(os.PRIO_PROCESS, thread, 19)
    with subprocess.Popen(
        ["timeout", str(4 * STALL_S), "sh", "-c", "while :; do :; done"],
        preexec_fn=lambda: os.sched_setaffinity(0, cpu),
    ):
        service.client.complete(PROMPT, 8)


def unsendable_key(service):
    time.sleep(3 * STALL_S)
    service.client.complete("Hello", 4)


def stopped_twice(service):
    service.ask_in_background(PROMPT, 4000)
    for _ in range(2):
        service.server.send_signal(signal.SIGINT)
        time.sleep(0.1)
    service.await_end()


def stopped_at_work(service):
    service.ask_in_background(PROMPT, 4000)
    service.server.terminate()
    service.await_end()


HEALTHY = (slow_save, suspend, starved, unsendable_key, stopped_twice, stopped_at_work)


def raises_an_alarm(box, case):
    def blamed():
        return sum(box.run("status", "--json").json["stops"].get(cause, 0) for cause in BLAMED)

    box.run("use", LARGE)
    before, service = blamed(), Service(box, {"LLAMA_API_KEY": "a\nb"} if case is unsendable_key else None)
    try:
        case(service)
    except RequestFailed:
        return True
    finally:
        service.server.terminate()
        service.await_end()
    return blamed() > before


def main():
    chance, targets = random.Random(sys.argv[1] if sys.argv[1:] else "1"), Targets()
    outcomes, alarms = Counter(), 0
    with scratch_box() as box:
        write_tiny(box.path / "tiny.gguf", "glm4moe")
        card = SharedCard(box, box.path / "tiny.gguf", f'--slot-save-path = "{box.path}"', shim.variables(box))
        for case in HEALTHY * HEALTHY_ROUNDS:
            alarms += (is_alarm := raises_an_alarm(box, case))
            print(f"{case.__name__.replace('_', ' ')}: {'FALSE ALARM' if is_alarm else 'left alone'}", flush=True)
        service = Service(box)
        for number in range(1, ROUNDS + 1):
            fault, began, rung = chance.choice(FAULTS), time.monotonic(), None
            with contextlib.suppress(subprocess.TimeoutExpired):
                cause(service, card, fault)
                rung = (service := Service(box)).rung
            outcome = "no answer" if rung is None else "the selected rung" if rung == LARGE else "the fallback"
            outcomes[fault, outcome] += 1
            print(f"{number:2} {fault}: {outcome} after {time.monotonic() - began:.1f} s", flush=True)
    for (fault, outcome), count in sorted(outcomes.items()):
        print(f"{fault}, {outcome}: {count}")
    answering = sum(count for (_, outcome), count in outcomes.items() if outcome != "no answer")
    targets.at_least(f"faults of {ROUNDS} that ended with a server answering", answering, ROUNDS, "")
    targets.at_most(f"false alarms in {len(HEALTHY) * HEALTHY_ROUNDS} healthy cases", alarms, 0, "")
    targets.finish()


if __name__ == "__main__":
    main()

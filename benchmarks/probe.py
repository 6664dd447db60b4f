"""What the conversation adds to a full probe, and how well `tune` estimates the time that it has left."""

import re
import time

from benchmarks.harness import Targets, scratch_box
from glmlaunch.launch.targets import resolve
from glmlaunch.probe.run import Options, measure
from glmlaunch.progress import Progress
from glmlaunch.text import parse_duration
from tests.support.builds import NEW_SERVER
from tests.support.models import write_medium
from tests.support.tool_model import TEMPLATE


class Stopwatch(Progress):
    """When each step first began."""

    def __init__(self):
        self.began = {}

    def update(self, label, fraction=None, eta_s=None):
        self.began.setdefault(label, time.monotonic())


def main():
    targets = Targets()
    with scratch_box() as box:
        (template := box.path / "chat.jinja").write_text(TEMPLATE)
        box.profile(NEW_SERVER, write_medium(box.path), args=f'--chat-template-file = "{template}"')
        launcher, watch, started = box.launcher(), Stopwatch(), time.monotonic()
        record, _ = measure(launcher, resolve(launcher, "8192/0/f16+none"), Options(), watch)
        assert record.conversation.tools == "ok", record
        talk_s = watch.began["checking the output again"] - watch.began["a conversation"]
        targets.at_most(
            "the conversation adds to a full probe", 100 * talk_s / (time.monotonic() - started - talk_s), 15, "%"
        )

        tuning = box.start("tune", "--ctx", 2048, "--kv", "f16", "--for", "agent")
        first = next(found for line in tuning.stderr if (found := re.search(r"used, about (.*) left", line)))
        started = time.monotonic()
        tuning.communicate()
        ratio = parse_duration(first[1]) / (time.monotonic() - started)
        targets.at_most(
            f"the estimate after tune's first load is {ratio:.2f} of the truth, off by", max(ratio, 1 / ratio), 2
        )
    targets.finish()


if __name__ == "__main__":
    main()

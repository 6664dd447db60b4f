"""Experts on unequal emulated cards, the planner against `--fit on`: python -m benchmarks.placement"""

from benchmarks.harness import Targets, scratch_box
from glmlaunch.core.rung import Rung
from glmlaunch.planner.placer import Placer
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import auto_placed
from tests.support import builds
from tests.support.models import MEDIUM_LAYER_MIB, write_medium

CARDS = ((30, 80), (80, 30), (45, 70), (25, 60, 40), (55, 22, 48), (30, 35, 70))
HEADROOM_MIB = 4


def loaded_mib(box, target):
    """The weights that a real load put on the cards, or None if it failed."""
    result = box.run("probe", "--json", "--quick", "--tokens", "4", target.rung, "--", *target.overlay.words, code=None)
    if result.code:
        return None
    lines = box.records(f"*/*/{result.json[0]['measurement']}.log")[0].read_text().splitlines()
    return sum(float(line.split()[-2]) for line in lines if " Emu" in line and "model buffer size" in line)


def main():
    targets, failed = Targets(), 0
    for sizes in CARDS:
        with scratch_box() as box:
            gpus = ",".join(f"G:Card{index}:{size}" for index, size in enumerate(sizes))
            box.profile(builds.NEW_SERVER, write_medium(box.path), tables=builds.emulated_env(gpus))
            planner, rung = Planner(box.launcher(), headroom_mib=HEADROOM_MIB), Rung.parse("1024/0/f16+none")
            (planned,) = auto_placed(planner, "1024/auto/f16+none")
            ours, fit = (loaded_mib(box, each) for each in (planned.target, Placer(planner, rung).as_fit_would(rung)))
        failed += ours is None
        if ours and fit:
            what = f"cards of {sizes} MiB: {ours:.0f} MiB of weights against {fit:.0f}, ahead by"
            targets.at_least(what, (ours - fit) / MEDIUM_LAYER_MIB, -1, "layers")
    targets.at_most("loads that failed", failed, 0, f"of {len(CARDS)}")
    targets.finish()


if __name__ == "__main__":
    main()

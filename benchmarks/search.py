"""The search of `tune` on simulated machines: how good its picks are, and how far its claims can be trusted."""

import random
import statistics

from benchmarks.harness import Targets
from glmlaunch.gate.speed import Goal, gain
from tests.tune.machines import Machine, search

MACHINES = 60


def main():
    targets, machines = Targets(), [Machine.random(random.Random(seed)) for seed in range(MACHINES)]
    for goal in Goal:
        winners = (search(machine, goal, seed, 0.03)[1] for seed, machine in enumerate(machines))
        shares = [
            each.best_seconds(goal) / each.seconds(one.point, goal) for each, one in zip(machines, winners, strict=True)
        ]
        targets.at_least(f"{goal}: the pick's speed over the best, on average", statistics.mean(shares), 0.97)
        targets.at_least(f"{goal}: the same at worst", min(shares), 0.85)
    for noise in (0.02, 0.1):
        covered = 0
        for seed, machine in enumerate(machines):
            _, winner, baseline = search(machine, Goal.AGENT, seed, noise)
            truth = machine.seconds(baseline.point, Goal.AGENT) / machine.seconds(winner.point, Goal.AGENT)
            announced = gain(winner.contender, baseline.contender, Goal.AGENT)
            covered += announced.low <= truth <= announced.high
        targets.at_least(
            f"announced intervals that cover the truth, at {noise:.0%} of noise", covered / MACHINES, 0.9, ""
        )
    targets.finish()


if __name__ == "__main__":
    main()

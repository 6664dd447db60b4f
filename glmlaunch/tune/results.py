"""What a tune found: the winners, what beats what, and how to choose them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from glmlaunch.errors import GlmlaunchError
from glmlaunch.gate.speed import AGENT_TURN_TOKENS, C, Contender, Goal, agent_turn_s, fastest
from glmlaunch.home.template import as_args, named_rung
from glmlaunch.launch.ladder import Row, selected_launch
from glmlaunch.launch.targets import selected_target
from glmlaunch.tune.search import Search, Tuned


def longest(contenders: Sequence[C], goal: Goal) -> C:
    ctx = max(one.rung.ctx for one in contenders)
    return fastest([one for one in contenders if one.rung.ctx == ctx], goal)


def beats(one: Contender, other: Contender, goal: Goal) -> bool:
    """In every respect: context, KV precision, speed and VRAM."""
    mine, theirs = ((each.rung.ctx, each.rung.kv_bits, -(each.record.memory.vram_mib or 0)) for each in (one, other))
    no_worse = all(a >= b for a, b in zip(mine, theirs, strict=True))
    return no_worse and fastest([other, one], goal) is not other


class Results:
    """The admitted rungs of a search, ranked for its goal."""

    def __init__(self, search: Search, by_cell: Sequence[Sequence[Tuned]]) -> None:
        self.search, self.goal = search, search.wishes.goal
        self.picks = [fastest(found, self.goal) for found in by_cell]
        self.all = sorted(
            (one for found in by_cell for one in found),
            key=lambda one: (-one.rung.ctx, -one.rung.kv_bits, -one.score(self.goal)),
        )
        self.winners = (
            {"fastest": fastest(self.all, self.goal), "longest": longest(self.all, self.goal)} if self.all else {}
        )

    def beaten_by(self, one: Tuned) -> Tuned | None:
        rivals = [other for other in self.all if beats(other, one, self.goal)]
        return max(rivals, key=lambda other: other.score(self.goal), default=None)

    def new_name(self, one: Tuned) -> str:
        size = f"{one.rung.ctx // 1024}k" if one.rung.ctx % 1024 == 0 else str(one.rung.ctx)
        return f"{size}-{one.rung.kv.replace(':', '.')}-{one.rung.spec}-ub{one.ubatch}".replace("+", "-")

    def needs_pasting(self, one: Tuned) -> bool:
        return bool(one.ubatch) and self.new_name(one) not in self.search.launcher.profile.rungs

    def winners_to_paste(self) -> list[Tuned]:
        """Once each, since the fastest can also be the longest."""
        return list({self.new_name(one): one for one in self.winners.values() if self.needs_pasting(one)}.values())

    def table_to_paste(self, one: Tuned) -> str:
        launcher = self.search.frontiers[one.ubatch].launcher
        named = launcher.profile.rungs[one.target.name].args if one.target.name else {}
        table = launcher.build.table
        replaced = {table.canonical(flag.name) for flag in launcher.flags}
        kept = [flag for name, flags in named.items() if table.canonical(name) not in replaced for flag in flags]
        return named_rung(self.new_name(one), str(one.rung), as_args([*kept, *launcher.flags], table))

    def use_command(self, one: Tuned) -> str:
        launcher = self.search.launcher
        return launcher.home.command_line(
            "use", launcher.profile.name, self.new_name(one) if one.ubatch else one.target.typed
        )

    def cautions(self) -> Iterator[str]:
        if self.goal is Goal.AGENT and self.all and not any(one.score(self.goal) for one in self.all):
            yield (
                f"No window holds an agent's turn of {AGENT_TURN_TOKENS:,} tokens, so these are ranked by decode. "
                "Try --ctx 16k."
            )
        launcher, saved = self.search.launcher, None
        with contextlib.suppress(GlmlaunchError):
            saved = selected_target(launcher, overridden=False)
        by_name = launcher.selection.name if launcher.selection.rung else "/" not in (launcher.profile.default or "")
        for one in self.winners_to_paste():
            if saved and saved.rung.includes(one.rung) and not by_name:
                yield (
                    f"`serve` starts {saved.rung} now, and the table to paste changes what that means. "
                    f"Once it is pasted, choose by name: {self.use_command(one)}"
                )

    def to_json(self) -> dict[str, Any]:
        selected = selected_launch(self.search.launcher)
        rungs = [
            Row(one.target, "ok", True, one.target.is_same(selected) and not one.ubatch, one.record).to_json()
            | {
                "ubatch": one.ubatch,
                "best_variant": one in self.picks,
                "beaten_by": rival.label if (rival := self.beaten_by(one)) else None,
                "agent_turn_s": agent_turn_s(one.record.speed),
            }
            for one in self.all
        ]
        winners = {
            what: {
                "rung": str(one.rung),
                "use": self.use_command(one),
                "paste": self.table_to_paste(one) if self.needs_pasting(one) else None,
            }
            for what, one in self.winners.items()
        }
        return {"goal": self.goal.value, "rungs": rungs, "fastest": None, "longest": None} | winners

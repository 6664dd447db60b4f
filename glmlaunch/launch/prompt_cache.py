"""Size the server's prompt cache, so that a side request does not cost a long conversation.

The server moves a conversation from its slot into this cache in RAM when another arrives, and drops one that is
larger than the limit.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from glmlaunch.core.command import Command
from glmlaunch.core.flags import Setting
from glmlaunch.engine.state import estimated_state_mib
from glmlaunch.host import memory
from glmlaunch.launch.launcher import Launcher, Prepared
from glmlaunch.launch.ram import RamNeed
from glmlaunch.text import duration, mib

# Titles and the like. A longer request can be an agent's sub-task, or the start of a new conversation.
SIDE_REQUEST_TOKENS = 4096
_FREE_SHARE, _LEAST_FREE_MIB = 0.1, 2048
# So that the size stays the same while the free RAM moves a little.
_STEP_MIB = 256


def ram_to_leave_mib() -> int:
    """What neither the prompt cache nor locked experts may take."""
    return max(round(memory.ram_capacity().resident_mib * _FREE_SHARE), _LEAST_FREE_MIB)


@dataclass(frozen=True)
class PromptCache:
    """`limit_mib` is what the server gets, and `spare_mib` the RAM that the weights leave for it.

    A build that `keeps_one` conversation whatever the limit loses none, and can take a whole window's RAM.
    """

    command: Command
    limit_mib: float
    token_mib: float
    checkpoints_mib: int
    spare_mib: int
    keeps_one: bool

    @property
    def window_mib(self) -> int:
        return math.ceil(self.command.window * self.token_mib + self.checkpoints_mib)

    @property
    def wanted_mib(self) -> int:
        return _STEP_MIB * math.ceil((self.window_mib + SIDE_REQUEST_TOKENS * self.token_mib) / _STEP_MIB)

    @property
    def largest_mib(self) -> int:
        """What it can grow to. One without a limit counts as one that holds a window."""
        limit = self.wanted_mib if math.isinf(self.limit_mib) else int(self.limit_mib)
        return max(limit, self.window_mib) if self.keeps_one and limit else limit

    @property
    def held_tokens(self) -> int:
        """The longest conversation that fits under the limit."""
        return max(int((min(self.limit_mib, self.largest_mib) - self.checkpoints_mib) / self.token_mib), 0)

    @property
    def is_stated(self) -> bool:
        return self.command.value(Setting.PROMPT_CACHE) is not None

    @property
    def sized_command(self) -> Command:
        if self.is_stated or self.limit_mib == self.command.prompt_cache_mib:
            return self.command
        return self.command.with_values({Setting.PROMPT_CACHE: str(int(self.limit_mib))})

    def warning(self, prefill_tps: float | None) -> str | None:
        """From what length a side request costs a conversation, how long that takes, and what would help."""
        command = self.command
        # Where each slot has a window of its own, a side request goes to another slot.
        if not command.table.get(Setting.PROMPT_CACHE) or (command.slots > 1 and not command.unified):
            return None
        smaller = "a smaller KV type or context"
        if self.keeps_one and self.limit_mib:
            if self.window_mib <= max(self.spare_mib, command.prompt_cache_mib):
                return None
            return (
                f"At a side request this build copies the whole conversation into RAM, up to {mib(self.window_mib)}, "
                f"and only {mib(self.spare_mib)} are spare. Expect paging then, unless you choose {smaller}."
            )
        if self.limit_mib >= self.window_mib:
            return None
        held = self.held_tokens
        cost = ""
        if prefill_tps:
            least, most = (duration(tokens / prefill_tps) for tokens in (held, command.window))
            cost = f", which takes at least {least} at that length and {most} for a full window"
        more_ram = f"{mib(max(self.wanted_mib - self.spare_mib, 0))} more free RAM"
        can_be_sized = self.is_stated and self.spare_mib >= self.wanted_mib
        return (
            f"The prompt cache of {mib(self.limit_mib)} holds a conversation of {held:,} tokens. A longer one is read "
            f"again after each side request, such as an agent's request for a title{cost}. "
            + (
                "Remove --cache-ram from the profile, and glmlaunch sizes it."
                if can_be_sized
                else f"It would take {more_ram}, or {smaller}."
            )
        )


def size_prompt_cache(
    launcher: Launcher, prepared: Prepared, need: RamNeed, leaving: Collection[int] = ()
) -> PromptCache:
    command, rung, room = prepared.command, prepared.target.rung, need.room(leaving)
    # The peak also has the weights that only passed through RAM to a GPU. With no figure at all, all weights count.
    weights_mib = max(need.projected, need.held) if need.projected else need.peak
    weights_mib = weights_mib or sum(file.size for file in prepared.setup.weights) // 2**20
    spare = max(room.resident_mib - weights_mib - need.shared - need.checkpoints - ram_to_leave_mib(), 0)
    token_mib = (need.state or estimated_state_mib(prepared.weights[0], rung)) / rung.ctx or 1e-9
    usual, keeps_one = command.prompt_cache_mib, not launcher.build.drops_long_prompts
    limit = math.inf if command.number(Setting.PROMPT_CACHE, 0) < 0 else usual
    cache = PromptCache(command, limit, token_mib, need.checkpoints // command.slots, spare, keeps_one)
    if cache.is_stated or not usual:
        return cache
    limit = max(min(cache.wanted_mib, spare - spare % _STEP_MIB), usual)
    if room.limit != memory.MACHINE:
        # Past a cgroup's or a ulimit's cap the server is killed, where the machine would only page.
        capped = max(room.with_swap_mib - need.held - need.shared - need.checkpoints - _STEP_MIB, 0)
        limit = min(limit, capped - capped % _STEP_MIB)
    return PromptCache(command, limit, token_mib, cache.checkpoints_mib, spare, keeps_one)

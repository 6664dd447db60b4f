"""How a launch did in a probe's conversation: what it read twice, and whether it can call tools."""

from typing import Literal

from glmlaunch.core.schema import Model

Tools = Literal["ok", "unparsed", "unsupported", "error"]
# A template may rewrite the end of a conversation, and some models resume only from a checkpoint.
ENOUGH_REUSE = 0.5
SITUATIONS = {
    "next_turn": "in the next turn",
    "after_side_request": "after a side request",
    "after_restart": "after a restart",
}


class Reuse(Model):
    """The share of the earlier prompt that was not read again, in three situations. None where it is unknown."""

    next_turn: float | None = None
    after_side_request: float | None = None
    after_restart: float | None = None

    def describe(self) -> str:
        known = [f"{share:.0%} {SITUATIONS[name]}" for name, share in self if share is not None]
        return ", ".join(known) or "not tested"

    @property
    def poor(self) -> list[str]:
        """The names of the figures that are too low for an agent's work."""
        return [name for name, share in self if share is not None and share < ENOUGH_REUSE]


class Conversation(Model):
    """`template_files` is a digest of the template files that the launch named, which can change under one name."""

    reuse: Reuse = Reuse.model_construct()
    tools: Tools | None = None
    takes_late_system_message: bool | None = None
    template_files: str | None = None

    def is_known_like(self, other: "Conversation") -> bool:
        """Whether it has a figure for each thing in which `other` does badly."""
        has_tools = self.tools is not None or "tools" not in other.lacks
        return has_tools and all(getattr(self.reuse, name) is not None for name in other.reuse.poor)

    def lost_since(self, old: "Conversation") -> list[str]:
        """What `old` could do and this can't, in words."""
        lost = [f"tool calls ({self.tools})"] if old.tools == "ok" and "tools" in self.lacks else []
        had = [name for name in self.reuse.poor if (getattr(old.reuse, name) or 0) >= ENOUGH_REUSE]
        return lost + [f"the reuse of the prompt {SITUATIONS[name]}" for name in had]

    @property
    def lacks(self) -> list[str]:
        """What an agent would miss in every session, in a word each."""
        reads_twice = set(self.reuse.poor) - {"after_restart"}
        return [*(["reuse"] if reads_twice else []), *(["tools"] if self.tools not in (None, "ok") else [])]

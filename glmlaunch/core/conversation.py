"""How a launch did in a probe's conversation: what it read twice, and whether it can call tools."""

from typing import Literal

from glmlaunch.core.schema import Model

Tools = Literal["ok", "unparsed", "unsupported", "error"]
# A template may rewrite the end of a conversation, and some models resume only from a checkpoint.
ENOUGH_REUSE = 0.5


class Reuse(Model):
    """The share of the earlier prompt that was not read again, in three situations. None where it is unknown."""

    next_turn: float | None = None
    after_side_request: float | None = None
    after_restart: float | None = None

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

    @property
    def lacks(self) -> list[str]:
        """What an agent would miss in every session, in a word each."""
        reads_twice = set(self.reuse.poor) - {"after_restart"}
        return [*(["reuse"] if reads_twice else []), *(["tools"] if self.tools not in (None, "ok") else [])]

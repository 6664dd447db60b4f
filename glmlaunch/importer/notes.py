"""What the operator is told about one profile, each thing once."""

from dataclasses import dataclass, field


@dataclass
class Notes:
    """What an import tells the operator.

    `filled` is what the file left to llama-server, and the profile has to spell out.
    """

    filled: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    left_out: dict[str, None] = field(default_factory=dict)

    def fill(self, text: str) -> None:
        self.filled[text] = None

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def leave_out(self, what: str) -> None:
        self.left_out[what] = None

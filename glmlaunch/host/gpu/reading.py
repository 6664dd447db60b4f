"""What any source says of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    """A physical card."""

    name: str
    uuid: str
    pci: str
    total_mib: int


@dataclass(frozen=True)
class Reading:
    """A card at one moment. `processes` gives MiB by PID; None where the driver can't tell, as under WSL."""

    free_mib: int
    processes: dict[int, int | None]

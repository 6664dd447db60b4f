"""What any source says of a GPU."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Card:
    """A physical card. Only NVIDIA's have a `uuid`. `total_mib` is None where the driver doesn't tell."""

    name: str
    uuid: str
    pci: str
    total_mib: int | None
    integrated: bool = False


@dataclass(frozen=True)
class Reading:
    """A card at one moment. `processes` gives MiB by PID; None where the driver can't tell, as under WSL.

    `in_ram` is what each has in the machine's RAM: of an integrated GPU a part of that figure, of a card more beside
    it. `evicted` is the part of `in_ram` that was asked for on the card.
    """

    free_mib: int
    processes: dict[int, int | None]
    in_ram: dict[int, int] = field(default_factory=dict)
    evicted: dict[int, int] = field(default_factory=dict)

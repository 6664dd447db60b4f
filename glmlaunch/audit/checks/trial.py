"""What the checks have in common."""

from abc import ABC, abstractmethod

from glmlaunch.audit.agenda import Agenda
from glmlaunch.audit.endpoint import Endpoint
from glmlaunch.audit.meter import Work


class Trial(ABC):
    """The requests behind the checks in `serves`. If they bring the server down, the first of those fails."""

    label: str
    serves: tuple[str, ...]

    def __init__(self, agenda: Agenda) -> None:
        self.agenda = agenda

    def fresh(self) -> "Trial":
        """The same trial with nothing observed."""
        return type(self)(self.agenda)

    @property
    @abstractmethod
    def work(self) -> Work:
        """What one server is expected to do."""

    @abstractmethod
    def speculative(self, server: Endpoint) -> None: ...

    @abstractmethod
    def plain(self, server: Endpoint) -> None:
        """Comes second, so it can look further into whatever the first did wrong."""

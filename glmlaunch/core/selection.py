"""Which rung is meant: a target, and the choice that `use` and `pin` save."""

from dataclasses import dataclass, field

from pydantic import Field, ValidationError

from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import FORMAT, Model, first_problem, parse_toml, without_nulls
from glmlaunch.errors import BadInput


@dataclass(frozen=True)
class Target:
    """A rung, with the name whose `args` apply to it.

    `why` says how it was arrived at; `needs_name`, that other names share the rung with other `args`.
    """

    rung: Rung
    name: str | None = None
    why: str = field(default="", compare=False)
    needs_name: bool = field(default=False, compare=False)

    @property
    def typed(self) -> str:
        """What to type on a command line for this target."""
        return self.name if self.name and self.needs_name else str(self.rung)

    def __str__(self) -> str:
        return f"{self.rung} ({self.name})" if self.name else str(self.rung)


class Choice(Model):
    """`build` names a folder under builds/."""

    rung: str | None = None
    name: str | None = None
    build: str | None = Field(default=None, pattern=r"^\w+$")

    def with_build(self, build: str | None) -> "Choice":
        return Choice(rung=self.rung, name=self.name, build=build)


class Selection(Choice):
    previous: Choice | None = None

    @property
    def current(self) -> Choice:
        return Choice(rung=self.rung, name=self.name, build=self.build)

    def then(self, choice: Choice) -> "Selection":
        """The selection after `choice` is made. Choosing the same again keeps the way back."""
        if choice == self.current:
            return self
        return Selection(rung=choice.rung, name=choice.name, build=choice.build, previous=self.current)

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps({"format": FORMAT, **without_nulls(self.model_dump())})

    @classmethod
    def from_toml(cls, raw: bytes, source: object) -> "Selection":
        hint = "Delete it, then choose again with `glmlaunch use`."
        data = parse_toml(raw, source, hint)
        try:
            selection = cls.model_validate(data)
            if selection.rung:
                Rung.parse(selection.rung)
        except ValidationError as error:
            raise BadInput(f"{source} is damaged: {first_problem(error)}.", hint) from None
        except BadInput as error:
            raise BadInput(f"{source} is damaged: {error.message}", hint) from None
        if "format" not in data:
            raise BadInput(f"{source} is damaged: format is missing.", hint)
        return selection

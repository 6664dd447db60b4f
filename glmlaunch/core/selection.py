"""The choice that `use` and `pin` save."""

from pydantic import Field, ValidationError

from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import FORMAT, Model, first_problem, parse_toml, without_nulls
from glmlaunch.errors import BadInput


class Choice(Model):
    """A rung and a pinned build, which names a folder under builds/."""

    rung: str | None = None
    name: str | None = None
    build: str | None = Field(default=None, pattern=r"^\w+$")

    def with_build(self, build: str | None) -> "Choice":
        return Choice(rung=self.rung, name=self.name, build=build)


class Selection(Choice):
    """The choice in force, with the one before it."""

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

"""The choice that `use` and `pin` save."""

from datetime import datetime

from pydantic import AwareDatetime, Field, ValidationError

from glmlaunch.core.overlay import Stored
from glmlaunch.core.rung import Rung
from glmlaunch.core.schema import FORMAT, Model, first_problem, parse_toml, without_nulls
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput


class Choice(Model):
    """A rung, its overlay if it is a variant, and a pinned build, which names a folder under builds/."""

    rung: str | None = None
    name: str | None = None
    tag: str | None = None
    overlay: Stored | None = None
    build: str | None = Field(default=None, pattern=r"^\w+$")

    @classmethod
    def of(cls, target: Target, build: str | None) -> "Choice":
        tag, overlay = target.overlay.tag or None, target.overlay.stored or None
        return Choice(rung=str(target.rung), name=target.name, tag=tag, overlay=overlay, build=build)

    def with_build(self, build: str | None) -> "Choice":
        return Choice(rung=self.rung, name=self.name, tag=self.tag, overlay=self.overlay, build=build)


class Selection(Choice):
    """The choice in force, with the one before it. Crashes count from the moment when it was `chosen`."""

    chosen: AwareDatetime | None = None
    previous: Choice | None = None

    @property
    def builds(self) -> set[str]:
        """The pinned copies of both choices."""
        return {choice.build for choice in (self, self.previous) if choice and choice.build}

    def made_at(self, moment: datetime | None) -> "Selection":
        return self.model_copy(update={"chosen": moment})

    @property
    def current(self) -> Choice:
        return self.with_build(self.build)

    def then(self, choice: Choice) -> "Selection":
        """The selection after `choice` is made. Choosing the same again keeps the way back."""
        return self if choice == self.current else Selection(**choice.model_dump(), previous=self.current)

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps({"format": FORMAT, **without_nulls(self.model_dump())})

    @classmethod
    def from_toml(cls, raw: bytes, source: object) -> "Selection":
        hint = "Delete it, then choose again with `glmlaunch use`."
        data = parse_toml(raw, source, hint, FORMAT)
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

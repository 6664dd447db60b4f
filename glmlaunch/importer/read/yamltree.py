"""YAML as text with line numbers. Nothing is typed, so `on` and `8080:80` stay as they were written."""

from dataclasses import dataclass, field

import yaml

from glmlaunch.errors import BadInput
from glmlaunch.importer.read import limits
from glmlaunch.importer.read.found import Place


@dataclass
class Entry:
    """A scalar has `text`, a list `items`, a mapping `fields`; null has none of them."""

    place: Place
    text: str | None = field(default=None, repr=False)
    items: list["Entry"] = field(default_factory=list)
    fields: dict[str, "Entry"] = field(default_factory=dict)
    tag: str = ""

    def __getitem__(self, key: str) -> "Entry":
        return self.fields.get(key) or Entry(self.place)

    @property
    def listed(self) -> list["Entry"]:
        """For keys that take one value or a list."""
        return self.items if self.text is None else [self]


def load(text: str, file: str) -> Entry:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        # Composing recurses, so the depth is checked on the flat events first.
        depth = 0
        for number, event in enumerate(yaml.parse(text, loader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            limits.NESTING.check(depth, file)
            limits.YAML_NODES.check(number, file)
        root = next(iter(yaml.compose_all(text, loader)), None)
    except yaml.YAMLError as error:
        # The library's own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise BadInput(
            f"{Place(file, mark.line + 1 if mark else 0)}: this is not valid YAML.",
            "Check the indentation (spaces, no tabs), the quotes and the aliases there.",
        ) from None
    return _Builder(file).build(root, 0) if root else Entry(Place(file))


class _Builder:
    def __init__(self, file: str) -> None:
        self.file = file
        self.count = 0

    def build(self, node: yaml.Node, depth: int) -> Entry:
        entry = Entry(Place(self.file, node.start_mark.line + 1), tag=node.tag)
        self.count += 1
        limits.YAML_NODES.check(self.count, entry.place)
        limits.NESTING.check(depth, entry.place)
        if isinstance(node, yaml.ScalarNode):
            entry.text = None if node.tag.endswith(":null") else node.value
            # Compose and llama-swap read True as a boolean, and pass it on in lower case.
            if node.tag.endswith(":bool") and node.value.lower() in ("true", "false"):
                entry.text = node.value.lower()
        elif isinstance(node, yaml.SequenceNode):
            entry.items = [self.build(item, depth + 1) for item in node.value]
        else:
            for key, value in node.value:
                child = self.build(value, depth + 1)
                if key.tag.endswith(":merge"):
                    for merged in child.items or [child]:
                        entry.fields = merged.fields | entry.fields
                elif isinstance(key, yaml.ScalarNode):
                    entry.fields[key.value] = child
        return entry

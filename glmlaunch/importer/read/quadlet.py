"""A Podman Quadlet's [Container] section, as the `podman run` that Podman makes of it."""

from collections.abc import Mapping, Sequence

from glmlaunch.errors import BadInput
from glmlaunch.importer.read.found import Place

# Keys whose whole value is one option's.
_OPTIONS = {
    "Volume": "--volume", "Mount": "--mount", "PublishPort": "--publish", "AddDevice": "--device",
    "Network": "--network", "WorkingDir": "--workdir", "Entrypoint": "--entrypoint", "Secret": "--secret",
}  # fmt: skip
# Keys whose value is a list of words.
_LISTS = {"Environment": "--env", "EnvironmentFile": "--env-file"}
SPLIT = (*_LISTS, "PodmanArgs", "Exec")
CARRIED = (*_OPTIONS, *SPLIT, "Image")


def run_words(section: Mapping[str, Sequence[Sequence[str]]], place: Place) -> list[str]:
    """`section` has the words of each assignment of each key."""
    if "Image" not in section:
        raise BadInput(f"{place}: the Quadlet has no Image= under [Container].", "Add the image that it runs.")
    words = ["podman", "run"]
    for key, option in (_OPTIONS | _LISTS).items():
        for value in (value for values in section.get(key, ()) for value in values):
            # A dash marks a device that may be absent.
            words.append(f"{option}={value.removeprefix('-') if key == 'AddDevice' else value}")
    words += [word for values in section.get("PodmanArgs", ()) for word in values]
    return [*words, *section["Image"][-1], *section.get("Exec", [()])[-1]]

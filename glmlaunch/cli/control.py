"""`start`, `stop` and `restart`."""

from collections.abc import Callable

from glmlaunch.cli.options import HomeOption, JsonOption, ProfileArgument
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.home import Home
from glmlaunch.host.systemd import Manager
from glmlaunch.service.unit.managed import Service, unit_name


def _pointing_to_systemctl(verb: str) -> Callable[..., None]:
    def command(profile: ProfileArgument = None, home: HomeOption = None, as_json: JsonOption = False) -> None:
        """Print the systemctl line that does this for the profile."""
        place = Home(home)
        name = place.profile_name(profile)
        if service := Service.find(place, name):
            hint = f"Run: {service.manager.command_line(verb, service.unit)}"
        else:
            hint = (
                f"{name} has no unit yet. Install one: {place.command_line('unit', name, '--install')}\n"
                f"Then run: {Manager(False, place.environ).command_line(verb, unit_name(name))}\n"
                f"Or run it in this terminal: {place.command_line('serve', name)}"
            )
        raise BadInput(f"glmlaunch leaves `{verb}` to systemd.", hint, kind=ErrorKind.USAGE)

    return command


start, stop, restart = map(_pointing_to_systemctl, ("start", "stop", "restart"))

"""Whether an address is free, and who has it if not."""

import errno
import os
import socket
import stat
import struct
from dataclasses import dataclass

from glmlaunch.errors import BadInput, ErrorKind, NotNow

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Holder:
    """Who has an address. The PID is unknown when it is another user's, and when only a connection holds it."""

    pid: int | None
    listens: bool = True


def is_unix_socket(host: str) -> bool:
    return host.endswith(".sock")


def hosts(host: str) -> list[str]:
    return [host] if is_unix_socket(host) and "," not in host else [part.strip() for part in host.split(",")]


def address(host: str, port: int | str) -> str:
    return host if is_unix_socket(host) else f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def url(host: str, port: int | str, is_secure: bool, prefix: str | None) -> str:
    """How a client on this machine reaches a server that listens on `host`."""
    one = hosts(host)[0]
    where = "localhost" if is_unix_socket(one) else address(_WILDCARDS.get(one, one), port)
    return f"{'https' if is_secure else 'http'}://{where}{prefix or ''}"


def is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost" or is_unix_socket(host)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def holder(host: str, port: int, option: int = socket.SO_REUSEADDR) -> Holder | None:
    """None when a server could listen there. `option` is what it sets to get past connections that have ended."""
    if is_unix_socket(host):
        return _socket_holder(host)
    try:
        family, kind, _, _, where = socket.getaddrinfo(os.fsencode(host), port, type=socket.SOCK_STREAM)[0]
        # SO_REUSEPORT would also get past a live server, and the two would then share the requests.
        if option == socket.SO_REUSEPORT and (listener := _listener(str(where[0]), port)):
            return listener
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, option, 1)
            trial.bind(where)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return _listener(str(where[0]), port) or Holder(None, listens=False)
        if error.errno == errno.EACCES:
            raise BadInput(f"This user may not listen on port {port}.", "Use a port from 1024 up.") from None
        raise NotNow(
            f"This machine has no address {host}.", "Check `host`, or wait for the network.", kind=ErrorKind.PORT
        ) from None
    return None


def _listener(ip: str, port: int) -> Holder | None:
    import psutil

    for each in psutil.net_connections("tcp"):
        if each.status == "LISTEN" and each.laddr and each.laddr.port == port:
            pair = {ip, each.laddr.ip}
            if len(pair) == 1 or "::" in pair or ("0.0.0.0" in pair and ":" not in "".join(pair)):
                return Holder(each.pid)
    return None


def peer_pid(connection: socket.socket) -> int | None:
    pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    return int(pid) or None


def _socket_holder(path: str) -> Holder | None:
    if len(os.fsencode(path)) > 107:
        raise BadInput(f"{path} is too long for a Unix socket.", "Use a path of at most 107 bytes.")
    if not os.path.isdir(os.path.dirname(path)):
        raise NotNow(f"The folder for the socket {path} is absent.", "Create it.", kind=ErrorKind.PORT)
    if not os.path.lexists(path):
        return None
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise BadInput(f"{path} exists and is not a socket.", "Move it away, or choose another `host`.")
    with socket.socket(socket.AF_UNIX) as trial:
        trial.settimeout(1)
        try:
            trial.connect(path)
        except ConnectionRefusedError:
            return None
        except OSError:
            return Holder(None)
        return Holder(peer_pid(trial))


def remove_dead_socket(path: str) -> None:
    """llama-server leaves its socket file behind, and then can't start on it."""
    if is_unix_socket(path) and os.path.lexists(path) and _socket_holder(path) is None:
        os.unlink(path)

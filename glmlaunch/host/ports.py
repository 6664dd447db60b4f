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
    """Who listens on an address; the PID is unknown when it is another user's."""

    pid: int | None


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


def holder(host: str, port: int) -> Holder | None:
    """None when a server could listen there."""
    if is_unix_socket(host):
        return _socket_holder(host)
    try:
        family, kind, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as trial:
            # As the server does, so that a connection in TIME_WAIT does not count.
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(where)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            return Holder(_listener(str(where[0]), port))
        if code == errno.EACCES:
            raise BadInput(f"This user may not listen on port {port}.", "Use a port from 1024 up.") from None
        raise NotNow(
            f"This machine has no address {host}.", "Check `host`, or wait for the network.", kind=ErrorKind.PORT
        ) from None
    return None


def _listener(ip: str, port: int) -> int | None:
    import psutil

    listening = [c for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr and c.laddr.port == port]
    listening.sort(key=lambda connection: not (connection.laddr and connection.laddr.ip == ip))
    return listening[0].pid if listening else None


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

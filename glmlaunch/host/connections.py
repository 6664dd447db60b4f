"""Who on this machine is connected to an IPv4 address."""

import socket
import sys
from pathlib import Path

_ESTABLISHED = "01"


def is_connected(ip: str, port: int) -> bool:
    """Quick, unlike `clients`, which goes through every process."""
    remote = f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{port:04X}"
    return f" {remote} {_ESTABLISHED} " in Path("/proc/net/tcp").read_text()


def clients(ip: str, port: int) -> list[int | None]:
    """Their PIDs; None for another user's process."""
    import psutil

    connected = (each for each in psutil.net_connections("tcp4") if each.status == psutil.CONN_ESTABLISHED)
    return [each.pid for each in connected if each.raddr == (ip, port)]

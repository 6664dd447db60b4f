"""The unit of an RPC worker. Whoever can connect to a worker controls it, so the unit decides who can."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network

from glmlaunch.engine.build import Build
from glmlaunch.engine.worker_command import CACHE_VARIABLE, DEFAULT_PORT, PROGRAM, worker_argv
from glmlaunch.errors import BadInput, ErrorKind
from glmlaunch.host import unitsyntax
from glmlaunch.host.cache import Cache
from glmlaunch.host.systemd import Manager
from glmlaunch.service.unit.install import FIRST_OPEN_PORT, Unit, gpu_groups, known_user
from glmlaunch.service.unit.unitfile import DEVICE_NODES, ORIGIN, SANDBOX, identity

# Private, shared (as Tailscale's), link-local and loopback: the internet routes none of them.
_LOCAL = [
    IPv4Network(network)
    for network in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "127.0.0.0/8")
]
_MOST_PUBLIC_ADDRESSES = 256
_HIDDEN_FOLDERS = ("/home/", "/root/", "/run/user/", "/tmp/", "/var/tmp/")
_REQUIRE_FILTER = """\
# Where the kernel can't filter addresses, as in many containers, systemd only warns. It then counts no traffic either.
IPAccounting=yes
ExecStartPre=+/bin/sh -c 'systemctl show --value -p IPIngressBytes %n | grep -Eqx "[0-9]{1,19}" || \\
  { echo "systemd cannot filter addresses here, so the worker would be open to all"; exit 1; }'"""


@dataclass(frozen=True)
class WorkerWish:
    """What the operator typed."""

    binary: str | None
    listen: str | None
    allow: Sequence[str]
    devices: str | None = None
    threads: int | None = None
    run_as: str | None = None


def plan_worker(wish: WorkerWish, environ: Mapping[str, str]) -> tuple[Unit, str]:
    """The unit, and the address to list in a profile's `workers`."""
    if not (wish.listen and wish.allow):
        raise BadInput(
            "A worker has no authentication, so it needs an address to listen on and a list of who may connect.",
            "Give both, as in --listen 192.168.1.20 --allow 192.168.1.10.",
            kind=ErrorKind.USAGE,
        )
    (host, port), allowed = _listening(wish.listen), _allowed(wish.allow)
    binary, run_as = _binary(wish.binary, environ), known_user(wish.run_as) if wish.run_as else None
    libraries = {name: environ[name] for name in ["LD_LIBRARY_PATH"] if environ.get(name)}
    cache = f"glmlaunch-worker/{port}"
    lines = [
        f"# {ORIGIN}",
        "",
        "[Unit]",
        f"Description=llama.cpp RPC worker on {host}:{port}",
        "Wants=network-online.target",
        "After=network-online.target nvidia-persistenced.service",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=exec",
        DEVICE_NODES,
        f"ExecStart={unitsyntax.command(worker_argv(binary, str(host), port, wish.devices, wish.threads))}",
        f"SyslogIdentifier=glmlaunch-worker@{port}",
        "# It exits 0 even when its address is not there yet.",
        "Restart=always",
        "RestartSec=5",
        "LimitMEMLOCK=infinity",
        "",
        "IPAddressDeny=any",
        f"IPAddressAllow={' '.join(map(str, allowed))}",
        _REQUIRE_FILTER,
        "",
        f"CacheDirectory={cache}",
        "CacheDirectoryMode=0700",
        *(f"Environment={name}=%C/{cache}" for name in (CACHE_VARIABLE, "XDG_CACHE_HOME")),
        *(f"Environment={unitsyntax.word(f'{name}={value}')}" for name, value in libraries.items()),
        "",
        *identity(run_as, "glmlaunch-worker", gpu_groups(), low_port=port < FIRST_OPEN_PORT),
        "# Of the users' folders it sees only its own build.",
        "ProtectHome=tmpfs",
        *(f"BindReadOnlyPaths={unitsyntax.word(folder)}" for folder in _hidden_folders(binary, libraries)),
        "",
        SANDBOX,
        "RestrictRealtime=yes",
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    texts = {f"glmlaunch-worker@{port}.service": "\n".join(lines) + "\n"}
    warnings = tuple(
        f"{network} is a public address, and a worker's traffic is not encrypted. Prefer a VPN such as WireGuard."
        for network in _public(allowed)
    )
    return Unit(Manager(False, environ), texts, run_as, warnings), f"{host}:{port}"


def _listening(typed: str) -> tuple[IPv4Address, int]:
    hint = "Give this machine's IPv4 address on the network that it shares with the server, as in 192.168.1.20:50052."
    text, colon, digits = typed.strip().partition(":")
    try:
        host, port = IPv4Address(text), int(digits) if colon else DEFAULT_PORT
    except ValueError:
        raise BadInput(f"--listen {typed} is not IP or IP:PORT.", hint) from None
    if not 0 < port < 2**16:
        raise BadInput(f"--listen {typed} has no valid port.", "Use one from 1 to 65535.")
    if host.is_unspecified:
        raise BadInput(f"--listen {typed} would open the worker on every network of this machine.", hint)
    return host, port


def _allowed(typed: Sequence[str]) -> list[IPv4Network]:
    hint = "Give the IPv4 address of the machine that runs the server, or its network, as in 192.168.1.0/24."
    networks = []
    for word in ",".join(typed).split(","):
        try:
            networks.append(IPv4Network(word.strip(), strict=False))
        except ValueError:
            raise BadInput(f"--allow has '{word}', which is not an IPv4 address or network.", hint) from None
    means_all = any(network.network_address.is_unspecified for network in networks)
    if means_all or sum(network.num_addresses for network in _public(networks)) > _MOST_PUBLIC_ADDRESSES:
        raise BadInput(f"--allow {','.join(typed)} would open the worker to the internet.", hint)
    return list(dict.fromkeys(networks))


def _public(networks: Sequence[IPv4Network]) -> list[IPv4Network]:
    return [network for network in networks if not any(network.subnet_of(local) for local in _LOCAL)]


def _binary(typed: str | None, environ: Mapping[str, str]) -> str:
    found = shutil.which(os.path.expanduser(typed or PROGRAM), path=environ.get("PATH"))
    if found is None:
        raise BadInput(
            f"There is no program {typed or PROGRAM}.",
            f"Build llama.cpp with -DGGML_RPC=ON, and give its {PROGRAM} with --binary.",
            kind=ErrorKind.NEEDS_BINARY,
        )
    if os.path.basename(found) == "llama-server":
        raise BadInput(f"{found} is the server, not an RPC worker.", f"Give the {PROGRAM} beside it.")
    return os.path.realpath(found)


def _hidden_folders(binary: str, env: Mapping[str, str]) -> list[str]:
    """Those of its build that the sandbox would hide. Back ends lie beside the program or its libraries."""
    linked = Build(binary, env, Cache(None)).linked.values()
    paths = {form for path in (binary, *linked) for form in (os.path.abspath(path), os.path.realpath(path))}
    return sorted({os.path.dirname(path) for path in paths if path.startswith(_HIDDEN_FOLDERS)})

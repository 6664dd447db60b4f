"""The text of a unit. The templates in systemd/ and `glmlaunch unit` both come from `render`."""

from dataclasses import dataclass, field

from glmlaunch.service import timing
from glmlaunch.service.managed import SETTINGS_FOLDER
from glmlaunch.service.stops import NOTE_NAME
from glmlaunch.service.timing import Timing
from glmlaunch.text import duration

GPU_GROUPS = ("video", "render")

_SANDBOX = """\
# Left out on purpose: PrivateDevices and ProtectClock hide the GPU; ProcSubset hides /proc/driver/nvidia and
# /proc/meminfo; MemoryDenyWriteExecute stops shader compilers; PrivateUsers hides the server from `wait`.
NoNewPrivileges=yes
PrivateMounts=yes
PrivateTmp=yes
ProtectSystem=strict
ProtectHome=read-only
ProtectProc=invisible
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6
RestrictNamespaces=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
LockPersonality=yes
SystemCallArchitectures=native
# This keeps mlock, and the NUMA and affinity calls.
SystemCallFilter=@system-service
SystemCallFilter=~@privileged
SystemCallErrorNumber=EPERM
UMask=0027"""


@dataclass(frozen=True)
class UnitSpec:
    """Every text is already in systemd's syntax. The defaults make the templates.

    `run_as` None is a user that systemd makes up. `paths` are whole lines that open the sandbox.
    """

    user: bool
    profile: str = "%i"
    program: str = "/usr/bin/env glmlaunch"
    home: str = "%E/glmlaunch"
    timing: Timing = field(default_factory=Timing)
    run_as: str | None = None
    groups: tuple[str, ...] = GPU_GROUPS
    environment: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()
    low_port: bool = False
    origin: str = "A template for the usual places. `glmlaunch unit PROFILE` prints the unit that fits yours."


def template(*, user: bool) -> str:
    if user:
        return render(UnitSpec(user=True, program="/usr/bin/env %h/.local/bin/glmlaunch"))
    return render(UnitSpec(user=False, paths=("StateDirectory=glmlaunch/%i",)))


def render(spec: UnitSpec) -> str:
    name, times = spec.profile, spec.timing
    load = "an assumed load of 3m" if times.load_s is None else f"the measured load of {duration(times.load_s)}"
    cache = f"%C/glmlaunch/{name}"
    lines = [
        f"# {spec.origin}",
        "",
        "[Unit]",
        f"Description=llama-server for the glmlaunch profile {name}",
        *([] if spec.user else ["After=network.target remote-fs.target nvidia-persistenced.service"]),
        f"# Long enough to hold {timing.START_BURST} failing loads, and too short to hold as many runs of --wait.",
        f"StartLimitIntervalSec={times.limit_interval_s}",
        f"StartLimitBurst={timing.START_BURST}",
        "",
        "[Service]",
        "Type=exec",
        *([] if spec.user else _device_nodes()),
        f"ExecStart={spec.program} serve {name} --wait {times.patience_s} --home {spec.home}",
        f"# Active only after a first token. This allows for {load} and {times.size / 1e9:.1f} GB from a cold disk.",
        f"ExecStartPost={spec.program} wait {name} --timeout {times.ready_s} --home {spec.home}",
        "# For `glmlaunch status`: systemd forgets how a run ended when it starts the next.",
        'ExecStopPost=-/bin/sh -c \'echo "$$SERVICE_RESULT $$EXIT_CODE $$EXIT_STATUS" >"$$GLMLAUNCH_STOP_NOTE"\'',
        "NotifyAccess=exec",
        f"SyslogIdentifier=glmlaunch@{name}",
        f"TimeoutStartSec={times.start_timeout_s}",
        f"TimeoutStopSec={timing.STOP_S}",
        "Restart=always",
        f"RestartSec={timing.RESTART_DELAY_S}",
        "# The gate's refusals: another try would end the same way.",
        "RestartPreventExitStatus=2 3",
        "LimitMEMLOCK=infinity",
        "",
        f"CacheDirectory=glmlaunch/{name}",
        f"Environment=GLMLAUNCH_STOP_NOTE={cache}/{NOTE_NAME}",
        *([] if spec.user else [f"Environment=XDG_CACHE_HOME={cache}"]),
        *(f"Environment={entry}" for entry in spec.environment),
        "# Both files are optional. The blank credential stands in for an absent key file.",
        f"EnvironmentFile=-%E/{SETTINGS_FOLDER}/{name}.env",
        f"LoadCredential=api-key:%E/{SETTINGS_FOLDER}/{name}.key",
        r"SetCredential=api-key:\n",
        "",
        *([] if spec.user else [*_identity(spec), *spec.paths, "", _SANDBOX, ""]),
        "[Install]",
        f"WantedBy={'default' if spec.user else 'multi-user'}.target",
    ]
    return "\n".join(lines) + "\n"


def _device_nodes() -> list[str]:
    return [
        "# NVIDIA makes its device files on first use through a setuid helper, which the sandbox forbids.",
        "ExecStartPre=-+/bin/sh -c 'exec >/dev/null 2>&1; nvidia-smi -L; nvidia-modprobe -u -c 0; exit 0'",
    ]


def _identity(spec: UnitSpec) -> list[str]:
    capability = "CAP_NET_BIND_SERVICE" if spec.low_port else ""
    return [
        f"User={spec.run_as}" if spec.run_as else "DynamicUser=yes",
        *([f"SupplementaryGroups={' '.join(spec.groups)}"] if spec.groups else []),
        f"CapabilityBoundingSet={capability}",
        *([f"AmbientCapabilities={capability}"] if capability else []),
    ]

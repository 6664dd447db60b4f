"""The text of a profile's two units. The templates in systemd/ and `glmlaunch unit` both come from `render`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glmlaunch.home.unit_settings import SETTINGS_FOLDER
from glmlaunch.launch import timing
from glmlaunch.launch.timing import Timing
from glmlaunch.service.runs.stops import NOTE_NAME
from glmlaunch.service.unit.managed import unit_name, watcher_name

GPU_GROUPS = ("video", "render")
ORIGIN = "Written by `glmlaunch unit`. Make your own changes with `systemctl edit`, and they outlive the next one."
DEVICE_NODES = """\
# NVIDIA makes its device files on first use through a setuid helper, which the sandbox forbids.
ExecStartPre=-+/bin/sh -c 'exec >/dev/null 2>&1; nvidia-smi -L; nvidia-modprobe -u -c 0; exit 0'"""
SANDBOX = """\
# Left out on purpose: PrivateDevices and ProtectClock hide the GPU; ProcSubset hides /proc/driver/nvidia and
# /proc/meminfo; MemoryDenyWriteExecute stops shader compilers; PrivateUsers hides the server from `wait`.
NoNewPrivileges=yes
PrivateMounts=yes
PrivateTmp=yes
ProtectSystem=strict
ProtectProc=invisible
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelModules=yes
ProtectKernelTunables=yes
# NCCL finds its network interfaces through netlink.
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
RestrictNamespaces=yes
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
    realtime: bool = False
    origin: str = "A template for the usual places. `glmlaunch unit PROFILE` prints the unit that fits yours."


def templates(*, user: bool) -> dict[str, str]:
    """Each template's text, by its file's name."""
    if user:
        spec = UnitSpec(user=True, program="/usr/bin/env %h/.local/bin/glmlaunch")
    else:
        spec = UnitSpec(user=False, paths=("StateDirectory=glmlaunch/%i",))
    return {name.replace("%i", ""): text for name, text in render(spec).items()}


def render(spec: UnitSpec) -> dict[str, str]:
    """Each unit's text, by its name. The server's comes first."""
    units = {unit_name(spec.profile): _server(spec), watcher_name(spec.profile): _watcher(spec)}
    return {name: "\n".join([f"# {spec.origin}", "", *lines]).rstrip() + "\n" for name, lines in units.items()}


def _server(spec: UnitSpec) -> list[str]:
    name, times = spec.profile, spec.timing
    systemctl = "systemctl --user" if spec.user else "+systemctl"
    return [
        "[Unit]",
        f"Description=llama-server for the glmlaunch profile {name}",
        *([] if spec.user else ["After=network.target remote-fs.target nvidia-persistenced.service"]),
        f"Wants={watcher_name(name)}",
        f"# Long enough to hold {timing.START_BURST} failing loads, and too short to hold as many runs of --wait.",
        f"StartLimitIntervalSec={times.limit_interval_s}",
        f"StartLimitBurst={timing.START_BURST}",
        "",
        "[Service]",
        "Type=exec",
        *([] if spec.user else [DEVICE_NODES]),
        f"ExecStart={spec.program} serve {name} --wait {times.patience_s} --home {spec.home}",
        f"# Active only after a first token. This allows for {times.basis}.",
        f"ExecStartPost={spec.program} wait {name} --timeout {times.ready_s} --home {spec.home}",
        "# Only starts that never got this far count towards the start limit.",
        f"ExecStartPost=-{systemctl} reset-failed %n",
        "# Saves the conversation, if the profile has keep_conversations. It asks systemd for the time that it needs.",
        f"ExecStop=-{spec.program} stop {name} --save-only --home {spec.home}",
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
        *(["# For the profile's priority.", "LimitNICE=-20", "LimitRTPRIO=90"] if spec.realtime else []),
        "",
        *_variables(spec),
        "# It is optional too. The blank credential stands in for an absent key file.",
        f"LoadCredential=api-key:%E/{SETTINGS_FOLDER}/{name}.key",
        r"SetCredential=api-key:\n",
        "",
        *_confinement(spec, realtime=spec.realtime),
        "[Install]",
        f"WantedBy={'default' if spec.user else 'multi-user'}.target",
    ]


def _watcher(spec: UnitSpec) -> list[str]:
    """It has the server's user and capabilities, or it could neither look into that process nor end it."""
    name = spec.profile
    return [
        "[Unit]",
        f"Description=Watch llama-server of the glmlaunch profile {name} for hangs",
        "# The server's unit starts it after each first token.",
        f"BindsTo={unit_name(name)}",
        f"After={unit_name(name)}",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        "Type=exec",
        f"ExecStart={spec.program} watch {name} --home {spec.home}",
        f"SyslogIdentifier=glmlaunch-watch@{name}",
        "# It has ended a server that hung; it was told to stop.",
        "SuccessExitStatus=4 143",
        "Restart=on-failure",
        f"RestartSec={timing.RESTART_DELAY_S}",
        "RestartPreventExitStatus=2",
        "",
        *_variables(spec),
        "",
        *_confinement(spec, realtime=False),
    ]


def _variables(spec: UnitSpec) -> list[str]:
    cache = f"%C/glmlaunch/{spec.profile}"
    return [
        f"CacheDirectory=glmlaunch/{spec.profile}",
        f"Environment=GLMLAUNCH_STOP_NOTE={cache}/{NOTE_NAME}",
        *([] if spec.user else [f"Environment=XDG_CACHE_HOME={cache}"]),
        *(f"Environment={entry}" for entry in spec.environment),
        "# This file is optional.",
        f"EnvironmentFile=-%E/{SETTINGS_FOLDER}/{spec.profile}.env",
    ]


def _confinement(spec: UnitSpec, *, realtime: bool) -> list[str]:
    if spec.user:
        return []
    return [
        # Without a name, each of the two units would get a made-up user of its own.
        *identity(spec.run_as, "glmlaunch", spec.groups, low_port=spec.low_port),
        *spec.paths,
        "",
        SANDBOX,
        "ProtectHome=read-only",
        *([] if realtime else ["RestrictRealtime=yes"]),
        "",
    ]


def identity(run_as: str | None, made_up: str, groups: Sequence[str], *, low_port: bool) -> list[str]:
    capability = "CAP_NET_BIND_SERVICE" if low_port else ""
    return [
        *([f"User={run_as}"] if run_as else ["DynamicUser=yes", f"User={made_up}"]),
        *([f"SupplementaryGroups={' '.join(groups)}"] if groups else []),
        f"CapabilityBoundingSet={capability}",
        *([f"AmbientCapabilities={capability}"] if capability else []),
    ]

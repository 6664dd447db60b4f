"""The guest as an operator has it: an account, a build tree, a model and a home, all with awkward names."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

PAYLOAD = Path("/opt/payload")
PROGRAM = str(PAYLOAD / "venv/bin/glmlaunch")
ACCOUNT = Path("/home/op")
HOME = ACCOUNT / """it's my "home" 100%i $USER"""
TREE = ACCOUNT / "llama.cpp/bin"
SLOTS = ACCOUNT / """slot's "of" 5%n $USER"""
SELECTED = HOME / "selected/main.toml"
LIBRARY = TREE / "libmtmd.so.1.0.0"
QUICK = ("--quick", "--tokens", "4")
JOURNAL = Path("/run/journal.txt")
KEY = "guest-key-1234"
SMALL, LARGE, UNMEASURED = "256/0/f16+none", "512/0/f16+mtp", "1024/0/f16+none"
# The rungs on an emulated card.
WIDE, NARROW = "2048/0/f16+none", "256/all/f16+none"
CARD_MIB, TAKEN = 64, Path("/opt/taken")


def sh(*words, code=0, umask=0o022):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd="/", umask=umask)
    assert code in (None, done.returncode), f"exit {done.returncode}: {words}\n{done.stdout}\n{done.stderr}"
    return done


def as_operator(*words):
    variables = ["XDG_RUNTIME_DIR=/run/user/1000", "HOME=/home/op", "PATH=/usr/bin:/bin", "UBATCH=32"]
    return ["setpriv", "--reuid=op", "--regid=op", "--init-groups", "env", "-i", *variables, *map(str, words)]


def glmlaunch(*words, code=0):
    """From the operator's shell."""
    return sh(*as_operator(PROGRAM, *words, "--home", HOME), code=code)


def sudo_glmlaunch(*words, code=0):
    """With a umask under which root's files would be closed to the unit's user."""
    return sh(*as_operator("sudo", PROGRAM, *words, "--home", HOME), code=code, umask=0o077)


def follow_hint(refused):
    """Paste the sudo line of a refusal."""
    return sh(*as_operator(*shlex.split(refused.stderr.rpartition("Run it as root: ")[2])))


def status(profile):
    return json.loads(glmlaunch("status", profile, "--json").stdout)


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.5)
    return value


@contextlib.contextmanager
def awaiting(pattern):
    """Wait, after the block, for a new line in the journal. Asking systemd again and again would slow the guest."""
    with JOURNAL.open(errors="replace") as journal:
        start = journal.seek(0, os.SEEK_END)
        yield

        def has_come():
            journal.seek(start)
            return re.search(pattern, journal.read())

        until(has_come)


def drop_in(unit, text):
    path = Path(f"/etc/systemd/system/{unit}.d/test.conf")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)


class Unit:
    def __init__(self, profile, port, *, user=False, kind="glmlaunch"):
        self.name, self.port, self.user = f"{kind}@{profile}.service", port, user
        self.profile = profile

    @property
    def watcher(self):
        return Unit(self.profile, 0, user=self.user, kind="glmlaunch-watch")

    @property
    def exposure(self):
        return float(re.findall(r": (\d+\.\d)", sh("systemd-analyze", "security", self.name).stdout)[-1])

    def await_watcher(self):
        line = f"Watching PID {self['MainPID']} "
        until(lambda: line in JOURNAL.read_text(errors="replace"))

    def starting(self):
        """Wait, after the block, until the unit has become active anew."""
        return awaiting(f"Started .*llama-server for the glmlaunch profile {self.profile}")

    def returns_after(self, number):
        """Send the server a signal, and wait for the next one."""
        with self.starting():
            os.kill(int(self["MainPID"]), number)

    def systemctl(self, *words, code=0):
        argv = as_operator("systemctl", "--user") if self.user else ["systemctl"]
        return sh(*argv, *words, self.name, code=code).stdout

    def __getitem__(self, name):
        return self.systemctl("show", "--value", "-p", name).strip()

    def proc(self, file):
        return Path(f"/proc/{self['MainPID']}/{file}")

    @property
    def ctx(self):
        words = self.proc("cmdline").read_text().split("\0")
        return int(words[words.index("--ctx-size") + 1])

    def restart(self, code=0):
        self.systemctl("reset-failed", code=None)
        self.systemctl("restart", code=code)

    def post(self, path, body, key=KEY):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}/api{path}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=1200) as answer:
            return json.load(answer)

    def answers(self):
        body = {"prompt": "Hello", "n_predict": 3, "ignore_eos": True}
        return self["ActiveState"] == "active" and self.post("/completion", body)["tokens_predicted"] == 3

    def override(self, text):
        """A drop-in, or none for empty text."""
        drop_in(self.name, text)
        sh("systemctl", "daemon-reload")


main = Unit("main", 8080)


@contextlib.contextmanager
def changed(path, content):
    """Replaced as a linker does it, so that a process that has it mapped lives on."""
    kept = path.with_name(f"{path.name}.kept")
    path.rename(kept)
    path.write_bytes(content)
    try:
        yield
    finally:
        kept.replace(path)


def profile_text(port, *, binary, model, top="", args=""):
    return f"""format = 1
binary = "{binary}"
model = "{model}"
port = {port}
env_prefix = "TINY"
{top}
[args]
--threads = 1
--batch-size = 32
--api-prefix = "/api"
{args}
"""


def set_up(*rungs, more=""):
    """Probe `rungs` from the operator's shell, choose the first, and install the unit. `more` ends the profile."""
    assert Path("/etc/systemd/system/payload.service").exists(), "this changes the machine, so it is for the guest"
    subprocess.Popen(["journalctl", "--follow", "--output=cat"], stdout=JOURNAL.open("w"), stderr=subprocess.DEVNULL)
    sh("useradd", "--create-home", "--uid", 1000, "op")
    Path("/etc/sudoers.d/op").write_text("op ALL=(ALL) NOPASSWD: ALL\n")
    shutil.copytree(PAYLOAD / "llama", TREE, symlinks=True)
    shutil.copy(PAYLOAD / "tiny.gguf", ACCOUNT / "tiny.gguf")
    for folder in (HOME / "profiles", SLOTS):
        folder.mkdir(parents=True)
    # The wrapper uses NUMA calls, and is a place to make one rung fail that has passed its probe.
    wrapper = ACCOUNT / "wrapper"
    wrapper.write_text(
        '#!/bin/sh\nfor word; do [ -e "/home/op/break-${word##*/}" ] && exit 1; done\n'
        'exec numactl --interleave=all "$@"\n'
    )
    wrapper.chmod(0o755)
    args = f'--ubatch-size = "${{UBATCH:-16}}"\n--load-mode = "mmap+mlock"\n--slot-save-path = {json.dumps(str(SLOTS))}'
    paths = {"binary": "~/llama.cpp/bin/llama-server", "model": "~/tiny.gguf"}
    text = profile_text(8080, **paths, top='wrapper = ["~/wrapper"]', args=f"{args}\n{more}")
    (HOME / "profiles/main.toml").write_text(text)
    sh("chown", "-R", "op:op", ACCOUNT)
    ACCOUNT.chmod(0o700)
    key = Path("/etc/glmlaunch.d/main.key")
    key.parent.mkdir()
    key.write_text(KEY + "\n")
    key.chmod(0o600)
    glmlaunch("probe", "main", *rungs, *QUICK)
    glmlaunch("use", "main", rungs[0])
    denied = glmlaunch("unit", "main", "--install", code=2)
    assert "enable --now glmlaunch@main.service" in follow_hint(denied).stdout


def clone_profile(name, text=None):
    """A profile with main's measurements, which bind to content and not to names."""
    sh("cp", "-a", HOME / "profiles/main.toml", HOME / f"profiles/{name}.toml")
    sh("cp", "-a", HOME / "measurements/main", HOME / f"measurements/{name}")
    path = HOME / f"profiles/{name}.toml"
    path.write_text(f'default = "{SMALL}"\n' + (text or path.read_text()))

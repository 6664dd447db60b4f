"""Real RPC workers: on loopback, or each in a network namespace of its own."""

import os
import subprocess

from glmlaunch.host.ports import free_port
from tests.support import builds
from tests.support.box import until

WORKER = builds.NEW_SERVER.with_name("ggml-rpc-server")


class Worker:
    """One `ggml-rpc-server`. `gpus` are emulated ones, as in "G:Card:64"; with none it offers its CPU.

    `enter` are the words that run a command on its machine.
    """

    def __init__(self, folder, gpus=None, *, host="127.0.0.1", enter=()):
        self.host, self.port, self.enter, self.process = host, free_port(), enter, None
        self.address = f"{host}:{self.port}"
        self.log = folder / f"worker-{self.port}.log"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder / "worker")}
        if gpus:
            self.env |= {"GGML_BACKEND_PATH": str(builds.emulated_gpu()), "GGML_EMULATED_GPUS": gpus}

    def start(self, **env):
        words = [*self.enter, WORKER, "--host", self.host, "--port", str(self.port), "--threads", "1"]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(words, env=self.env | env, stdout=log, stderr=log)
        until(self._listens)
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, self.log.read_text()
        with open(f"/proc/{self.process.pid}/net/tcp") as table:
            return f":{self.port:04X} 00000000:0000 0A" in table.read()


def workers_line(*workers):
    """For the top of a profile."""
    return f"workers = {[worker.address for worker in workers]}"


class Network:
    """The server's machine and those of its workers, each a network namespace with no way out. It needs no root."""

    def __init__(self, folder):
        self.folder, self.workers, self._holders = folder, [], []
        self.enter = self._machine(["unshare", "--user", "--map-root-user", "--net"])
        _ip(self.enter, "link set lo up")

    def add_worker(self, gpus=None):
        """On a machine of its own, with a cable to the server's. It is not started yet."""
        number = len(self.workers) + 1
        enter = self._machine([*self.enter, "unshare", "--net"])
        _ip(self.enter, f"link add name cable{number} type veth peer name eth0 netns {self._holders[-1].pid}")
        for machine, link, end in ((self.enter, f"cable{number}", 1), (enter, "eth0", 2)):
            _ip(machine, f"address add 10.77.{number}.{end}/24 dev {link}")
            _ip(machine, f"link set {link} up")
        self.workers.append(Worker(self.folder, gpus, host=f"10.77.{number}.2", enter=enter))
        return self.workers[-1]

    def cut_off(self, worker):
        """Its packets vanish, and neither side is told."""
        _ip(worker.enter, f"route add blackhole {worker.host[:-1]}1/32")

    def heal(self, worker):
        _ip(worker.enter, f"route del blackhole {worker.host[:-1]}1/32")

    def close(self):
        for worker in self.workers:
            worker.stop()
        for holder in self._holders:
            holder.communicate()

    def _machine(self, words):
        """It lasts until its holder's stdin closes."""
        holder = subprocess.Popen([*words, "sh", "-c", "echo; read end"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._holders.append(holder)
        assert holder.stdout.readline(), "no network namespace can be made here"
        return ["nsenter", "--target", str(holder.pid), "--user", "--net", "--preserve-credentials"]


def _ip(enter, words):
    subprocess.run([*enter, "ip", *words.split()], env={"PATH": f"{os.defpath}:/usr/sbin:/sbin"}, check=True)

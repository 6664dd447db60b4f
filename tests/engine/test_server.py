import multiprocessing
import os
import time

import psutil

from glmlaunch.core.command import Command
from glmlaunch.engine.engines import LLAMA_CPP
from glmlaunch.engine.server import ChildServer
from tests.support.box import until


def hold(command):
    with ChildServer(command):
        time.sleep(60)


def test_no_round_of_a_killed_owner_leaves_a_wrappers_own_group(box):
    """The watchdog races the kernel's clean-up of the owner, so one round proves little."""
    wrapper = ("sh", "-c", 'timeout 60 "$0" 60; exit')
    command = Command(wrapper, "sleep", (), {"HOME": str(box.path), "PATH": os.defpath}, LLAMA_CPP.known_flags())
    for _ in range(40):
        owner = multiprocessing.get_context("fork").Process(target=hold, args=(command,))
        owner.start()
        # The watchdog, sh, timeout and sleep.
        until(lambda pid=owner.pid: len(psutil.Process(pid).children(recursive=True)) == 4)
        owner.kill()
        owner.join()
        until(lambda: not box.processes(), 10)

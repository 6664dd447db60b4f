import os
import signal
import subprocess
import sys

from glmlaunch.service.unit.guardian import Guardian, writing
from tests.support.box import until

AWKWARD = """it's "a" 100%s $HOME `id` \\n"""
KILLED = """
import os, pathlib, sys
from glmlaunch.service.unit.guardian import Guardian, writing
with Guardian([writing(pathlib.Path(sys.argv[1]), "restored")], os.environ):
    os.killpg(0, 9)
"""


def test_it_acts_when_the_block_is_left_unless_dismissed(tmp_path):
    path = tmp_path / AWKWARD
    with Guardian([writing(path, AWKWARD)], os.environ) as guardian:
        guardian.dismiss()
    assert not path.exists() and not guardian.failed
    with Guardian(["false", writing(path, AWKWARD)], os.environ) as guardian:
        assert not path.exists()
    assert path.read_text() == AWKWARD and guardian.failed
    assert list(tmp_path.iterdir()) == [path]


def test_it_acts_when_its_owners_whole_process_group_is_killed(tmp_path):
    path = tmp_path / "choice"
    owner = subprocess.run([sys.executable, "-c", KILLED, path], start_new_session=True)
    assert owner.returncode == -signal.SIGKILL
    until(path.exists)
    assert path.read_text() == "restored"

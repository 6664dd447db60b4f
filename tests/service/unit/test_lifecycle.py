"""`start`, `stop` and `restart` without a unit. The guest has them with one."""

import shutil
import signal

import pytest

from tests.service.conftest import SMALL


@pytest.mark.parametrize("verb", ["start", "restart"])
def test_without_a_unit_they_say_how_to_get_one_and_stop_nothing(small, verb):
    with small.serving(SMALL) as (server, _):
        assert "glmlaunch unit p --user --install" in small.run(verb, code=2).err
        assert server.poll() is None


@pytest.mark.parametrize("is_frozen", [False, True])
def test_stop_returns_when_the_server_has_gone(small, is_frozen):
    with small.serving(SMALL) as (server, _):
        if is_frozen:
            server.send_signal(signal.SIGSTOP)
        assert small.run("stop", "--json").json == {"profile": "p", "stopped": True}
        assert server.poll() is not None
    assert small.run("status", "--json").json["stops"] == {"stopped": 1}
    assert "p was not running" in small.run("stop").out


def test_stop_leaves_another_profiles_server_on_the_same_model_and_port(small):
    shutil.copy(small.home / "profiles/p.toml", small.home / "profiles/q.toml")
    with small.serving("p", SMALL) as (server, _):
        assert not small.run("stop", "q", "--json").json["stopped"]
        assert server.poll() is None

import pytest

from tests.service.conftest import exposure, setting


@pytest.fixture
def worker(box, new_server):
    def run(*words, code=0):
        return box.run("unit", "--worker", "--binary", new_server.with_name("ggml-rpc-server"), *words, code=code)

    return run


def test_it_is_sound_hardened_and_open_only_to_those_named(worker, analyze):
    text = worker("--listen", "127.0.0.1:50060", "--allow", "127.0.0.2, 127.1.0.0/16", "--allow", "127.0.0.3").out
    assert analyze(text, "verify") == ""
    assert exposure(analyze(text, "security", "--offline=true")) <= 3
    assert setting(text, "ExecStart").endswith("ggml-rpc-server --host 127.0.0.1 --port 50060 --cache")
    assert setting(text, "IPAddressDeny") == "any"
    assert setting(text, "IPAddressAllow") == "127.0.0.2/32 127.1.0.0/16 127.0.0.3/32"


# These units are only printed: nothing listens or connects.
REFUSED = {
    "no address": ("--allow 127.0.0.1", "needs an address"),
    "nobody allowed": ("--listen 127.0.0.1", "needs an address"),
    "every address": ("--listen 0.0.0.0 --allow 127.0.0.1", "on every network"),
    "a name": ("--listen localhost --allow 127.0.0.1", "is not IP"),
    "a bad port": ("--listen 127.0.0.1:70000 --allow 127.0.0.1", "no valid port"),
    "everyone": ("--listen 127.0.0.1 --allow 0.0.0.0/0", "to the internet"),
    "half of everyone": ("--listen 127.0.0.1 --allow 128.0.0.0/1", "to the internet"),
    "a mistyped prefix": ("--listen 127.0.0.1 --allow 127.0.0.0/2", "to the internet"),
    "systemd's word for everyone": ("--listen 127.0.0.1 --allow any", "not an IPv4 address or network"),
    "a user unit": ("--listen 127.0.0.1 --allow 127.0.0.1 --user", "only a system unit"),
}


@pytest.mark.parametrize(("words", "reason"), REFUSED.values(), ids=REFUSED)
def test_it_refuses(worker, words, reason):
    assert reason in worker(*words.split(), code=2).err


def test_a_line_break_in_a_device_cannot_add_a_setting(worker):
    words = ("--listen", "127.0.0.1", "--allow", "127.0.0.1", "--device", "CPU\nUser=root")
    assert "control character" in worker(*words, code=2).err

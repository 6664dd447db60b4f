import subprocess

import pytest

from glmlaunch.audit.options import Options, choose_checks
from glmlaunch.audit.remote import Address, audit_url
from glmlaunch.engine.client import Client
from glmlaunch.host.ports import free_port
from tests.audit.proxy import Proxy
from tests.audit.scripted import write_scripted
from tests.support.box import until

MTP = ("--spec-type", "draft-mtp", "--spec-draft-n-max", "2")


@pytest.fixture(scope="session")
def scripted(models):
    """The model and its chat template."""
    return models / "scripted.gguf", write_scripted(models / "scripted.gguf")


@pytest.fixture(scope="package")
def start(new_server, scripted):
    """`start(*flags)` is the address of a server of the scripted model; each is started once."""
    running = {}

    def address(*flags):
        if flags not in running:
            port, (model, template) = free_port(), scripted
            argv = [new_server, "-m", model, "--chat-template-file", template, "--port", port, "-t", 1, "--fit", "off"]
            process = subprocess.Popen(
                map(str, [*argv, "-c", 3072, "-np", 1, "--cache-ram", 0, *flags]),
                env={"XDG_CONFIG_HOME": "/dev/null"},
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            running[flags] = process, f"http://127.0.0.1:{port}"
            with Client(running[flags][1]) as client:
                until(lambda: process.poll() is not None or client.is_healthy())
            assert process.poll() is None
        return running[flags][1]

    yield address
    for process, _ in running.values():
        process.kill()
        process.wait()


@pytest.fixture
def plain(start):
    return start()


@pytest.fixture
def mtp(start):
    return start(*MTP)


@pytest.fixture
def synthetic(start):
    """It keeps drafts without verifying them."""
    return start(*MTP, "--spec-synth-rates", "0.5,0.2")


@pytest.fixture
def slotted(start):
    """With and without speculation, three slots each."""
    return start(*MTP, "-np", "3"), start("-np", "3")


@pytest.fixture
def proxy():
    proxies = []

    def make(upstream, before=None, after=None):
        proxies.append(Proxy(upstream, before, after))
        return proxies[-1]

    yield make
    for each in proxies:
        each.close()


@pytest.fixture
def audit():
    """`audit(url, reference, "replay,stop")` is the JSON of those checks. One open-ended text is enough for most."""

    def run(server, reference, only=None, *, window=None, slots=None, positions=256, **options):
        addresses = [each and Address.parse(getattr(each, "url", each), "--url") for each in (server, reference)]
        chosen = Options(checks=choose_checks(only, None), positions=positions, **options)
        return audit_url(*addresses, chosen, window=window, slots=slots).to_json()

    return run


@pytest.fixture
def check(audit):
    return lambda server, reference, name, **options: audit(server, reference, name, **options)["checks"][name]

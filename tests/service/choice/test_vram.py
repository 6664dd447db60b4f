import pytest

from glmlaunch.errors import Refused
from glmlaunch.host.gpu import nvml
from glmlaunch.service.choice.choose import Wish, choose
from glmlaunch.service.monitor.status import status_of

SMALL, LARGE = "256/0/f16+none", "32768/0/f16+none"


@pytest.mark.slow
def test_headroom_and_status_count_the_gpu(box, old_server, tiny_glm, vulkan, monkeypatch):
    # The emulated card compiles each kernel slowly, so it holds the cache and one layer, and shares one test.
    box.profile(old_server, tiny_glm, args='-b = 8\n-ngl = 3\n-fa = "off"\n--no-op-offload = true', tables=vulkan())
    small, large = (row["vram_mib"] for row in box.probe(SMALL, LARGE, "--tokens", 4))
    assert small < large
    # Its free memory is the machine's, which drifts.
    monkeypatch.setattr("glmlaunch.service.choice.choose.vram_available", lambda *_: [1000])
    launcher = box.launcher()
    assert str(choose(launcher, Wish(longest=True, headroom_mib=1000 - large)).rung) == LARGE
    assert str(choose(launcher, Wish(longest=True, headroom_mib=1001 - large)).rung) == SMALL
    with pytest.raises(Refused):
        choose(launcher, Wish(headroom_mib=1001 - small))

    with box.serving(SMALL) as (process, _):
        monkeypatch.setattr("glmlaunch.host.gpu.cards", lambda: [nvml.Card("card", "GPU-1", "", 32000)])
        monkeypatch.setattr(nvml, "read", lambda uuid: nvml.Reading(100, {process.pid: 1234, 1: 500}))
        found = status_of(launcher.home, "p").to_json()
    assert (found["vram_mib"], found["peak_vram_mib"]) == (1234, small)

import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.core.speed import Sample


def with_speed(box, rung, tps):
    """Store the rung's record again, with steady runs at this speed."""
    records, rung = box.launcher().records, Rung.parse(rung)
    runs = [
        Sample(workload=kind, depth=50, prompt_tokens=50, prompt_ms=9, tokens=101, decode_ms=1e5 / tps + jitter)
        for kind in ("code", "prose")
        for jitter in (0, 0.1)
    ]
    records.add(records.read(rung, records.ids(rung)[-1]).model_copy(update={"samples": tuple(runs)}), "")


@pytest.mark.parametrize(("mtp_tps", "winner"), [(101, "none"), (102.5, "none"), (110, "mtp")])
def test_every_command_picks_the_same_rung(measured, mtp_tps, winner):
    for rung, tps in [("512/2/q8_0+none", 100), ("512/2/q8_0+mtp", mtp_tps), ("1024/4/f16+none", 50)]:
        with_speed(measured, rung, tps)
    picks = [
        measured.run("serve", "512/2/q8_0", "--dry-run", "--json").json["rung"],
        measured.run("use", "--fastest", "--json").json["rung"],
        measured.run("tune", "--ctx", "512", "--kv", "q8_0", "--dry-run", "--json").json["fastest"]["rung"],
    ]
    assert picks == [f"512/2/q8_0+{winner}"] * 3
    compared = measured.run("compare", "512/2/q8_0+none", "512/2/q8_0+mtp", "--json").json
    assert compared["decode_tps"][0]["significant"] == (winner == "mtp")

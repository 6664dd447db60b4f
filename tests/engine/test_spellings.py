"""Which edits of a profile's flags leave a measured rung admitted."""

import pytest

RUNG = "512/2/q8_0+none"


@pytest.mark.parametrize(
    "added",
    [
        "--n-predict = 5",
        "--threads-http = 2",
        "--skip-chat-parsing = true",
        "--ui-mcp-proxy = true",
        "--fit-target = 512",
        "--ignore-eos = true",
        "--special = true",
    ],
)
def test_a_harmless_flag_needs_no_new_probe(measured, new_server, tiny_glm, added):
    measured.profile(new_server, tiny_glm, args=added)
    assert added.split()[0] in measured.run("serve", RUNG, "--dry-run").out


@pytest.mark.parametrize(
    ("probed", "same", "other"),
    [
        pytest.param('-fa = "on"', "--flash-attn = 1", '-fa = "auto"', id="a switch"),
        pytest.param("--rope-scale = 2", '--rope-scale = "2.0"', '--rope-scale = "2.5"', id="a number"),
        pytest.param(
            "--rope-scale = 2\n--rope-freq-scale = 1\n-ub = 64",
            "-ub = 64\n--rope-scale = 2\n--rope-freq-scale = 1",
            "--rope-freq-scale = 1\n--rope-scale = 2\n-ub = 64",
            id="two flags of which the last wins",
        ),
    ],
)
def test_only_the_value_that_runs_counts(box, new_server, tiny_glm, probed, same, other):
    box.profile(new_server, tiny_glm, args=probed)
    box.probe(RUNG)
    box.profile(new_server, tiny_glm, args=same)
    box.run("serve", RUNG, "--dry-run")
    box.profile(new_server, tiny_glm, args=other)
    box.run("serve", RUNG, "--dry-run", code=2)

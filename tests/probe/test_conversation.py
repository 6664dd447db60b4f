"""The conversation of a probe, on real servers."""

import gguf
import pytest

from glmlaunch.demo.model import write_tiny
from tests.service.choice.test_pin import rebuild
from tests.support import shim
from tests.support.box import QUICK
from tests.support.tool_model import TEMPLATE

RUNG = "2048/0/f16+none"
TURNS = "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}<assistant>"
OFFERS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS
REJECTS_TOOLS = "{% if tools and 'tide' in tools | tojson %}{{ raise_exception('no tools') }}{% endif %}" + TURNS
REJECTS_LATE_SYSTEM = (
    "{% for message in messages[1:] %}{% if message.role == 'system' %}{{ raise_exception('too late') }}{% endif %}"
    "{% endfor %}" + TEMPLATE
)


def with_template(box, server, model, template=TEMPLATE, args="", **more):
    (box.path / "chat.jinja").write_text(template)
    box.profile(server, model, args=f'--jinja = true\n--chat-template-file = "{box.path}/chat.jinja"\n{args}', **more)


def probed(box, *words, code=0):
    result = box.run("probe", RUNG, "--json", *QUICK, *words, code=code)
    return result.json[0], result.err


def test_a_sound_launch_reuses_its_prompts_and_calls_tools(box, every_server, tiny_glm):
    with_template(box, every_server, tiny_glm)
    row, said = probed(box)
    assert row["tools"] == "ok"
    assert min(row["reuse"]["next_turn"], row["reuse"]["after_side_request"]) > 0.9
    assert "template" not in said
    assert "lacks" not in box.run("rungs").out


@pytest.mark.parametrize(
    ("template", "args", "tools", "advice"),
    [
        (TURNS, "", "unsupported", "--chat-template-file"),
        (OFFERS_TOOLS, "", "unparsed", "--chat-template-file"),
        (REJECTS_TOOLS, "", "error", "--chat-template-file"),
        (REJECTS_LATE_SYSTEM, "", "ok", "a system message after the first"),
    ],
    ids=["dropped", "unparsed", "rejected", "late-system-message"],
)
def test_a_template_that_spoils_an_agents_work_is_a_warning(box, new_server, tiny_glm, template, args, tools, advice):
    with_template(box, new_server, tiny_glm, template, args)
    row, said = probed(box)
    assert (row["status"], row["tools"]) == ("ok", tools)
    assert advice in said
    assert advice in box.run("show", RUNG).err
    assert ("lacks" in box.run("rungs").out) == (tools != "ok")


def test_a_model_without_a_template_passes_without_tools(box, any_server, tiny_glm):
    box.profile(any_server, tiny_glm)
    row, _ = probed(box)
    assert (row["status"], row["tools"], row["reuse"]["next_turn"] > 0.9) == ("ok", "unsupported", True)


def test_a_models_second_template_for_tools_counts(box, new_server, monkeypatch):
    def write_header(writer, write=gguf.GGUFWriter.write_header_to_file):
        writer.add_chat_template([{"name": "default", "template": TURNS}, {"name": "tool_use", "template": TEMPLATE}])
        write(writer)

    monkeypatch.setattr(gguf.GGUFWriter, "write_header_to_file", write_header)
    write_tiny(model := box.path / "two.gguf", "glm4moe")
    box.profile(new_server, model)
    assert probed(box)[0]["tools"] == "ok"


def test_a_figure_is_null_once_its_template_or_cache_flags_differ(box, new_server, tiny_glm):
    with_template(box, new_server, tiny_glm, args="--cache-ram = 0")
    row, said = probed(box)
    assert row["reuse"]["after_side_request"] < 0.1
    assert "Raise --cache-ram" in said

    with_template(box, new_server, tiny_glm, args="--cache-ram = 100")
    (row,) = box.run("rungs", "--json").json
    assert (row["admitted"], row["tools"], set(row["reuse"].values())) == (True, "ok", {None})
    (box.path / "chat.jinja").write_text(TURNS)
    (row,) = box.run("rungs", "--json").json
    assert (row["admitted"], row["tools"], row["reuse"]) == (True, None, None)
    assert "template has changed since tool calls were tested" in box.run("connect", "openai").err
    (box.path / "chat.jinja").unlink()
    box.run("rungs")


def test_a_full_probe_finds_a_cache_that_holds_only_short_conversations(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm, args="--cache-ram = 1")
    assert probed(box)[0]["reuse"]["after_side_request"] > 0.9
    (row,) = box.run("probe", RUNG, "--tokens", "4", "--json").json
    assert row["reuse"]["after_side_request"] < 0.1
    assert probed(box)[0]["reuse"]["after_side_request"] < 0.1


def test_compare_shows_a_hybrid_model_that_lost_its_checkpoints(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    before, _ = probed(box)
    after, said = probed(box, "--", "--ctx-checkpoints", "0")
    assert "remove --ctx-checkpoints 0" in said
    reuse = box.run("compare", before["target"], after["target"], "--json").json["reuse"]
    assert reuse["a"]["next_turn"] > 0.5 > reuse["b"]["next_turn"]
    # This build saves no checkpoints with a slot.
    assert before["reuse"]["after_restart"] == 0


@pytest.mark.parametrize("fault", ["fatal-cache", "fatal-tools"])
def test_a_crash_in_the_conversation_fails_the_probe(box, new_server, tiny_glm, fault):
    with_template(box, new_server, tiny_glm, tables=f"[env]\n{shim.variables(box)}")
    shim.switch(box, fault)
    assert probed(box, code=4)[0]["failure"]["cause"] == "crash"


@pytest.mark.slow
@pytest.mark.parametrize("knows_old_figures", [True, False])
def test_the_pin_stays_when_a_new_build_reads_every_prompt_again(box, build_copy, tiny_glm, knows_old_figures):
    tables = f"[env]\n{shim.variables(box)}"
    box.profile(build_copy, tiny_glm, tables=tables)
    probed(box)
    pinned = box.run("pin", "--json").json["binary"]
    if not knows_old_figures:
        box.profile(build_copy, tiny_glm, args="--cache-ram = 100", tables=tables)
    rebuild(build_copy)
    shim.switch(box, "no-reuse")
    refusal = box.run("pin", "--update", "--accept-slower", code=4).err
    assert "loses the reuse of the prompt in the next turn" in refusal
    assert box.run("pin", "--json").json["binary"] == pinned


@pytest.mark.slow
def test_a_soak_finds_the_abort_on_a_prompt_that_returns_whole(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    probed(box)
    assert probed(box, "--soak", "20s", code=4)[0]["failure"]["cause"] == "crash"

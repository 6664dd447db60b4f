"""ik_llama.cpp through the operator's commands, on a real build."""

import shutil
import subprocess
import tomllib
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.demo.model import write_tiny
from glmlaunch.engine.build import Build
from glmlaunch.engine.client import Client, RequestFailed
from glmlaunch.engine.engines import IK
from glmlaunch.engine.ik.projection import parse_buffers
from glmlaunch.engine.llamacpp.projection import log_until
from glmlaunch.engine.log import device_buffers, explain_exit
from glmlaunch.host.cache import Cache
from glmlaunch.host.memory import ram_capacity
from glmlaunch.planner.predict import Planner
from glmlaunch.planner.recommend import auto_placed
from tests.support import faulty
from tests.support.box import Box
from tests.support.models import write_projector

PLAIN, MTP = "512/2/q8_0+none", "512/2/q8_0+mtp"
KEY = "sk-never-on-a-command-line"


@pytest.fixture(scope="session")
def ik_probed(tmp_path_factory, ik_server, tiny_glm):
    box = Box(tmp_path_factory.mktemp("ik-probed"))
    box.profile(ik_server, tiny_glm)
    box.probe(PLAIN, MTP)
    box.close()
    return box


@pytest.fixture
def on_ik(box, ik_probed, ik_server, tiny_glm):
    """tiny-glm on the fork, with passes of PLAIN and MTP, and what has been learned of the build."""
    for folder in ("home", ".cache"):
        shutil.copytree(ik_probed.path / folder, box.path / folder)
    box.profile(ik_server, tiny_glm)
    return box


def copied(server, folder):
    """A build's own files, each in its place as seen from the binary."""
    root = server.resolve().parents[1]
    build = Build(str(server), {}, Cache(None))
    for source in (Path(path).resolve() for _, path in build.paths):
        target = folder / source.parent.relative_to(root)
        target.mkdir(parents=True, exist_ok=True)
        for file in (source, *(link for link in source.parent.iterdir() if link.resolve() == source != link)):
            shutil.copy(file, target, follow_symlinks=False)
    return folder / "bin" / server.name


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["new_server", "ik_server"])
def test_a_glm_is_probed_refused_on_a_changed_library_and_served(box, request, engine, tiny_glm):
    binary = copied(request.getfixturevalue(engine), box.path / "build")
    box.run("init", "p", "--binary", binary, "--model", tiny_glm, "--", "-t", "1", "--port", box.port)
    box.run("serve", MTP, code=2)
    (row,) = box.probe(MTP)
    assert row["acceptance"] > 0

    library = next(binary.parents[1].rglob("libllama.so")).resolve()
    original = library.read_bytes()
    library.write_bytes(original + b"rebuilt")
    assert str(library) in box.run("serve", MTP, code=3).err

    library.write_bytes(original)
    with box.serving(MTP) as (process, client):
        assert psutil.Process(process.pid).exe() == str(binary)
        assert client.complete("a b c", 16).sample("prose", 0).drafted > 0


def test_both_engines_give_the_same_tokens_and_probabilities(on_ik, measurements, new_server, tiny_glm):
    def predictions():
        with on_ik.serving(PLAIN) as (_, client):
            return client.complete("a b c", 8, n_probs=5).predictions

    forked = predictions()
    shutil.copytree(measurements, on_ik.home / "measurements", dirs_exist_ok=True)
    on_ik.profile(new_server, tiny_glm)
    upstream = predictions()
    assert [token for token, _ in forked] == [token for token, _ in upstream]
    assert [top[token] for token, top in forked] == pytest.approx([top[token] for token, top in upstream], abs=0.05)


def test_a_pass_on_one_engine_admits_nothing_on_the_other(on_ik, new_server, tiny_glm):
    on_ik.profile(new_server, tiny_glm)
    on_ik.run("serve", PLAIN, "--dry-run", code=3)


def test_its_own_flags_bind_and_make_a_variant(on_ik, ik_server, tiny_glm):
    (row,) = on_ik.probe(PLAIN, "--", "-rtr", "-amb", "128")
    assert row["args"] == ["--attention-max-batch", "128", "--run-time-repack"]
    on_ik.profile(ik_server, tiny_glm, args="-mla = 1")
    assert "--mla-use" in on_ik.run("serve", MTP, "--dry-run", code=2).err


def test_a_kv_type_comes_from_the_build(on_ik, new_server, tiny_glm):
    assert on_ik.probe("512/2/q6_0+none")[0]["status"] == "ok"
    on_ik.profile(new_server, tiny_glm)
    assert "q6_0" in on_ik.run("probe", "512/2/q6_0+none", code=2).err


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"args": "-mtp = true"}, "Set it in the rung"),
        ({"args": "--fit = true"}, "places tensors by what is free"),
        ({"args": "--dry-run = true"}, "without its weights"),
        ({"args": '--load-mode = "none"'}, "--load-mode"),
        ({"top": 'workers = ["127.0.0.1:9"]'}, "can't use workers"),
        ({"top": 'host = "/tmp/llm.sock"'}, "can't listen"),
    ],
    ids=["MTP", "fit", "a dry run", "llama.cpp's flag", "workers", "a socket"],
)
def test_what_the_fork_cannot_promise_is_refused(on_ik, ik_server, tiny_glm, edit, said):
    on_ik.profile(ik_server, tiny_glm, **edit)
    assert said in on_ik.run("serve", PLAIN, code=2).err


def test_an_architecture_without_mtp_is_refused_before_a_load(on_ik, ik_server):
    write_tiny(on_ik.path / "qwen.gguf", "qwen35moe")
    on_ik.profile(ik_server, on_ik.path / "qwen.gguf")
    error = on_ik.run("probe", MTP, "--json", code=3).json["error"]
    assert error["kind"] == "mtp-graph"
    assert "glm4_moe" in error["message"]


def test_mtp_that_never_drafts_fails_its_probe(on_ik, ik_server, tiny_glm):
    on_ik.profile(ik_server, tiny_glm, top=faulty.wrapper(on_ik))
    faulty.set_fault(on_ik, "flags", "--no-multi-token-prediction")
    (row,) = on_ik.probe(MTP, code=4)
    assert "draft" in row["reason"]


def test_a_key_guards_it_and_is_on_no_command_line(on_ik):
    env = {"LLAMA_API_KEY": f"{KEY},second *"}
    with on_ik.serving(PLAIN, env=env, key=KEY) as (process, client):
        assert KEY not in " ".join(psutil.Process(process.pid).cmdline())
        assert client.complete("a", 2).tokens
        with Client(client.url, key="second *") as second:
            assert second.complete("a", 2).tokens
        with Client(client.url) as stranger, pytest.raises(RequestFailed, match="401"):
            stranger.complete("a", 2)
        on_ik.run("wait")
        assert on_ik.run("status", "--json").json["live"]["idle_slots"] == 1


@pytest.mark.slow
def test_the_chosen_rung_is_pinned_waited_for_and_seen_running(on_ik):
    on_ik.run("use", MTP)
    on_ik.run("pin")
    on_ik.run("verify")
    with on_ik.serving() as (process, _):
        assert psutil.Process(process.pid).exe().startswith(str(on_ik.home / "builds"))
        on_ik.run("wait")
        assert on_ik.run("status", "--json").json["rung"] == MTP


def test_a_launch_of_the_fork_is_imported_and_probed(on_ik, ik_server, tiny_glm):
    line = f"{ik_server} -m {tiny_glm} -c 512 -t 1 -fa on -fmoe -amb 64 -ot exps=CPU -mtp --draft-max 3"
    on_ik.run("import", "-", "--name", "new", input=line)
    profile = tomllib.loads((on_ik.home / "profiles/new.toml").read_text())
    assert profile["default"] == "512/0/f16+mtp3"
    assert profile["args"]["--attention-max-batch"] == 64
    assert on_ik.probe("new", profile["default"], "--", "--draft-p-min", "0")[0]["status"] == "ok"


@pytest.mark.slow
def test_a_prompt_of_several_pieces_reaches_its_depth(on_ik):
    (row,) = on_ik.run("probe", "16384/2/f16+none", "--tokens", "8", "--json").json
    assert row["status"] == "ok"
    assert row["coverage"]["prompt_tokens"] >= 0.9 * 16384


def test_a_projector_gets_an_image(on_ik, ik_server, tiny_glm):
    write_projector(projector := on_ik.path / "mmproj.gguf")
    # This build's flash attention aborts on the image.
    on_ik.profile(ik_server, tiny_glm, args=f'--mmproj = "{projector}"\n--flash-attn = "off"')
    assert on_ik.probe("1024/0/f16+none")[0]["coverage"]["image"]


def test_a_prompt_that_is_too_long_is_an_error_unless_the_profile_wants_it_cut(on_ik, ik_server, tiny_glm):
    with on_ik.serving(PLAIN) as (_, client), pytest.raises(RequestFailed, match="exceeds the available context"):
        client.complete([300] * 600, 2)
    on_ik.profile(ik_server, tiny_glm, args='--context-shift = "on"')
    with on_ik.serving(PLAIN) as (_, client):
        assert client.complete([300] * 600, 2).tokens


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (b"glm4moe", b"glm9moe", "unknown model architecture"),
        (b"1.attn_q.w", b"1.attn_z.w", "attn_q.weight' not found"),
    ],
)
def test_a_failed_load_has_its_reason(on_ik, ik_server, tiny_glm, old, new, said):
    (broken := on_ik.path / "broken.gguf").write_bytes(tiny_glm.read_bytes().replace(old, new))
    on_ik.profile(ik_server, broken)
    assert said in on_ik.probe(PLAIN, code=4)[0]["reason"]


def test_a_failed_allocation_of_ram_is_not_put_down_to_a_gpu(ik_server, tiny_glm):
    words = ["prlimit", f"--as={2**31}", ik_server, "-m", tiny_glm, "--port", "0", "-t", "1", "-c", "9000000"]
    ran = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=60)
    failure = explain_exit(ran.stdout, ran.returncode, loaded=False)
    assert (failure.cause, failure.on_host) == ("kv-cache", True)


def test_the_length_of_an_ngram_draft_is_set_by_the_profile_and_binds(on_ik, ik_server, tiny_glm):
    rung = "512/2/q8_0+ngram-mod"
    on_ik.profile(ik_server, tiny_glm, args="--spec-ngram-n-max = 48\n--spec-ngram-n-min = 4")
    on_ik.probe(rung)
    assert "--draft-min 4 --draft-max 48" in on_ik.run("serve", rung, "--dry-run").out
    on_ik.run("serve", MTP, "--dry-run")
    on_ik.profile(ik_server, tiny_glm, args="--spec-ngram-n-max = 64\n--spec-ngram-n-min = 4")
    assert "measured with 48" in on_ik.run("serve", rung, "--dry-run", code=2).err


@pytest.mark.slow
def test_the_twin_is_planned_in_little_ram_and_its_locked_experts_count(on_ik, ik_server, twin):
    # The twin is fourteen times this limit, and its KV cache more than twice.
    limited = f'wrapper = ["prlimit", "--as={10 * 2**30}"]'
    on_ik.profile(ik_server, twin, top=limited)
    (row,) = on_ik.run("plan", "131072/92/q8_0+none", "--vram", "48000", "--json").json
    assert row["parts"]["kv"] == pytest.approx(25024, abs=8)
    assert row["parts"]["weights"] + row["ram_mib"] - 512 == pytest.approx(136293, abs=4)
    lacks_ram = row["ram_mib"] + 1024 > ram_capacity().resident_mib
    assert row["fits"] != lacks_ram and ("GGML_CUDA_NO_PINNED" in row["warnings"][0]) == lacks_ram
    on_ik.profile(ik_server, twin, top=limited, tables='[env]\nGGML_CUDA_NO_PINNED = "1"')
    assert on_ik.run("plan", "131072/92/q8_0+none", "--vram", "48000", "--json").json[0]["fits"]


def test_a_stand_in_for_shards_has_the_buffers_of_the_model(on_ik, ik_server, new_server, medium_glm):
    split = [new_server.with_name("llama-gguf-split"), "--split-max-tensors", "100", medium_glm, on_ik.path / "m"]
    subprocess.run(split, check=True, capture_output=True)
    on_ik.profile(ik_server, min(on_ik.path.glob("m-*.gguf")))
    command = on_ik.launcher().prepare(Target(Rung.parse("16384/4/f16+mtp"))).command
    planned = IK.parse_projection(IK.projection_log(command, 60), (), shares_model=True)
    log, _ = log_until(command, lambda log: "HTTP server listening" in log, 60)
    loaded = parse_buffers(log)
    assert (planned.host.kv, planned.host.mtp) == pytest.approx((loaded.kv, loaded.mtp), rel=0.02)
    assert planned.host.total == pytest.approx(sum(device_buffers(log).values()), rel=0.02)
    assert not planned.moves_last


@pytest.mark.parametrize("moves_last", [False, True], ids=["April's order", "August's order"])
def test_auto_fills_the_cards_in_either_order(on_ik, ik_server, medium_glm, monkeypatch, moves_last):
    parse = IK.parse_projection
    monkeypatch.setattr(IK, "parse_projection", lambda *a, **k: replace(parse(*a, **k), moves_last=moves_last))
    on_ik.profile(ik_server, medium_glm)
    one, two = (Planner(on_ik.launcher(), headroom_mib=0, vram_mib=[1100] * cards) for cards in (1, 2))
    (on_one,), (on_two,) = (auto_placed(planner, "512/auto/f16+none") for planner in (one, two))
    assert on_one.fits and not one.predict(Target(replace(on_one.rung, n_cpu_moe=on_one.rung.n_cpu_moe - 1))).fits
    assert on_two.fits and on_two.ram_mib < on_one.ram_mib

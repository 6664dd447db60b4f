"""Models by name, with the real huggingface_hub client and a hub on loopback."""

import os
import subprocess
import tomllib

import pytest

from glmlaunch.host.ports import free_port
from glmlaunch.models.hub import HubReference
from tests.support.box import until
from tests.support.hub import COMMIT, serving_hub

SNAPSHOT = f"~/.cache/huggingface/hub/models--org--tiny-GGUF/snapshots/{COMMIT}"


@pytest.fixture
def hub(box, tiny_glm):
    with serving_hub(box) as hub:
        hub.repos["org/tiny-GGUF"] = {"README.md": b"", "tiny-BF16.gguf": b"x", "tiny-Q8_0.gguf": tiny_glm.read_bytes()}
        yield hub


@pytest.fixture
def init(box, new_server):
    return lambda model, name="p", **options: box.run("init", name, "--binary", new_server, "--model", model, **options)


def written(box, name="p"):
    return tomllib.loads((box.home / f"profiles/{name}.toml").read_text())


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("org/m-GGUF", ("org/m-GGUF", None)),
        ("org/m:UD-Q4_K_XL", ("org/m", "UD-Q4_K_XL")),
        ("https://huggingface.co/org/m", ("org/m", None)),
        ("hf.co/org/m:Q8_0", ("org/m", "Q8_0")),
        ("models/m.gguf", None),
        ("./org/m", None),
        ("/srv/m", None),
        ("tests/models", None),
    ],
)
def test_a_name_is_told_from_a_path(typed, expected):
    reference = HubReference.parse(typed)
    assert (reference and reference[:2]) == expected


def test_init_downloads_once_and_names_the_local_file(box, hub, init):
    assert "Downloading tiny-Q8_0.gguf" in init("org/tiny-GGUF").err
    assert written(box)["model"] == f"{SNAPSHOT}/tiny-Q8_0.gguf"
    assert written(box)["args"]["--alias"] == "p"
    hub.repos.clear()
    init("org/tiny-GGUF:q8_0", "second")
    assert written(box, "second")["model"] == written(box)["model"]
    assert hub.fetched == [("tiny-Q8_0.gguf", 0)]


def test_every_shard_is_fetched_and_a_missing_one_is_made_up_for(box, hub, init, new_server, tiny_glm, tmp_path):
    split = [new_server.with_name("llama-gguf-split"), "--split-max-tensors", "40", tiny_glm, tmp_path / "tiny-Q4_K_M"]
    subprocess.run(split, check=True, capture_output=True)
    shards = {f"Q4_K_M/{path.name}": path.read_bytes() for path in sorted(tmp_path.glob("tiny-Q4_K_M-*"))}
    hub.repos["org/tiny-GGUF"] |= shards
    init("org/tiny-GGUF")
    assert [name for name, _ in hub.fetched] == list(shards)
    model = box.launcher("p").model
    assert len(model.files) == len(shards) > 1
    os.unlink(os.path.realpath(model.files[-1].path))
    init("org/tiny-GGUF", "second")
    assert [name for name, _ in hub.fetched[len(shards) :]] == list(shards)[-1:]


def test_a_killed_download_goes_on_where_it_stopped(box, hub, init, new_server, tiny_glm):
    # The client writes 10 MiB at a time.
    hub.repos["org/tiny-GGUF"]["tiny-Q8_0.gguf"] += bytes(12 << 20)
    hub.stall_after = 11 << 20
    first = box.start("init", "p", "--binary", new_server, "--model", "org/tiny-GGUF")
    until(lambda: any(path.stat().st_size >= 10 << 20 for path in box.path.rglob("*.incomplete")))
    first.kill()
    first.wait()
    init("org/tiny-GGUF")
    assert hub.fetched[-1] == ("tiny-Q8_0.gguf", 10 << 20)
    assert box.launcher().profile.model.read_bytes() == hub.repos["org/tiny-GGUF"]["tiny-Q8_0.gguf"]


def test_nothing_is_fetched_without_room_for_it(hub, init):
    hub.claimed_size = 2**60
    assert init("org/tiny-GGUF", code=75).err.count("HF_HUB_CACHE") == 1
    assert not hub.fetched


def test_nothing_is_fetched_for_a_profile_that_cannot_be_written(box, hub, new_server):
    box.run("init", "p", "--binary", "./nowhere", "--model", "org/tiny-GGUF", code=2)
    box.run("init", "p", "--binary", new_server, "--model", "org/tiny-GGUF", "--", "--no-such-flag", code=2)
    assert not hub.fetched


def test_a_damaged_download_is_not_kept(box, hub, init):
    hub.damaged = True
    assert "damaged" in init("org/tiny-GGUF", code=75).err
    assert not list(box.path.glob(".cache/huggingface/hub/*/blobs/*"))


def test_a_wrong_name_says_what_there_is(hub, init):
    assert "It has BF16, Q8_0." in init("org/tiny-GGUF:F16", code=2).err
    assert "neither a file here nor a repository" in init("org/other", code=2).err


def test_a_gated_repository_needs_the_token_which_is_not_stored(box, hub, init):
    hub.tokens["org/tiny-GGUF"] = "hf_hunter2"
    assert "HF_TOKEN" in init("org/tiny-GGUF", code=2).err
    made = init("org/tiny-GGUF", env={"HF_TOKEN": "hf_hunter2"})
    assert "hunter2" not in made.text + str(written(box))


def test_a_hub_that_is_down_is_a_reason_to_try_later(hub, init):
    down = init("org/tiny-GGUF", code=75, env={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert "Can't download org/tiny-GGUF" in down.err


def test_offline_nothing_is_asked(hub, init):
    assert "HF_HUB_OFFLINE forbids" in init("org/tiny-GGUF", code=2, env={"HF_HUB_OFFLINE": "1"}).err
    assert not hub.fetched


def test_import_downloads_what_the_launch_would_have_but_not_in_a_dry_run(box, hub, new_server, tiny_qwen):
    hub.repos["org/tiny-GGUF"]["mmproj-F16.gguf"] = tiny_qwen.read_bytes()
    line = f"{new_server} -hf org/tiny-GGUF:Q8_0 -c 512"
    box.run("import", "-", "--dry-run", input=line)
    assert not hub.fetched
    box.run("import", "-", "--name", "p", input=line)
    assert box.launcher().profile.model.name == "tiny-Q8_0.gguf"
    assert written(box)["args"]["--mmproj"].endswith("/mmproj-F16.gguf")


def test_import_takes_the_head_that_llama_cpp_would_unless_the_launch_has_one(box, hub, new_server, tiny_glm):
    hub.repos["org/tiny-GGUF"] |= {"mtp-tiny-BF16.gguf": b"y", "mtp-tiny-Q4_0.gguf": tiny_glm.read_bytes()}
    line = f"{new_server} -hf org/tiny-GGUF:Q8_0 -c 512 --spec-type draft-mtp"
    box.run("import", "-", "--name", "p", input=line)
    assert written(box)["args"]["--model-draft"] == f"{SNAPSHOT}/mtp-tiny-Q4_0.gguf".replace("~", str(box.path))
    assert "mtp-tiny" not in box.run("import", "-", "--dry-run", input=f"{line} -md {tiny_glm}").out


@pytest.mark.parametrize(
    ("model", "others", "mark", "expected"),
    [
        ("m-Q4_K_M.gguf", "mmproj-m-BF16.gguf mmproj-m-q8_0.gguf", "mmproj", "mmproj-m-q8_0.gguf"),
        ("b/m-Q4_K_M.gguf", "a/mmproj-Q4_0.gguf b/mmproj-F32.gguf mmproj-Q8_0.gguf", "mmproj", "b/mmproj-F32.gguf"),
        ("m-Q4_K_M.gguf", "a/mmproj-F16.gguf", "mmproj", None),
        ("m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf mtp-m-Q4_K_M.gguf", "mtp-", "mtp-m-Q4_K_M.gguf"),
    ],
    ids=["nearest in bits", "nearest folder", "another model's folder", "a head of the same tag"],
)
def test_a_sidecar_is_chosen_by_llama_cpps_rule(model, others, mark, expected):
    assert HubReference("org/m", "Q4_K_M").sidecar([model, *others.split()], model, mark) == expected


def test_import_takes_a_name_as_its_model(box, hub, new_server):
    box.run("import", "-", "--name", "p", "--model", "org/tiny-GGUF", input=f"{new_server} -m /m.gguf -c 512")
    assert written(box)["model"] == f"{SNAPSHOT}/tiny-Q8_0.gguf"

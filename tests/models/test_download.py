"""Models by name, with the real huggingface_hub client and a hub on loopback."""

import os
import subprocess
import time
import tomllib

import pytest

from glmlaunch.errors import BadInput, NotNow
from glmlaunch.host.ports import free_port
from glmlaunch.models import download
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
    reference = HubReference.parse(typed, {})
    assert (reference and reference[:2]) == expected


def test_init_downloads_once_and_names_the_local_file(box, hub, init):
    assert "Downloading tiny-Q8_0 to" in init("org/tiny-GGUF").err
    assert written(box)["model"] == f"{SNAPSHOT}/tiny-Q8_0.gguf"
    assert written(box)["args"] == {"--alias": "p", "--metrics": True}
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
    # A token that was pasted or read from a file often ends in white space.
    made = init("org/tiny-GGUF", env={"HF_TOKEN": "hf_hunter2 \r\n", "GLMLAUNCH_DEBUG": "1"})
    assert "hunter2" not in made.text + str(written(box))


def test_a_token_that_is_no_valid_header_is_not_quoted(hub, init):
    assert "hunter" not in init("org/tiny-GGUF", code=75, env={"HF_TOKEN": "hf_hunter2\nhunter3\n"}).text


def test_a_hub_that_is_down_is_a_reason_to_try_later(hub, init):
    down = init("org/tiny-GGUF", code=75, env={"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"})
    assert "Can't download org/tiny-GGUF" in down.err


@pytest.mark.parametrize("request_kind", ["listing", "file"])
def test_a_hub_that_forbids_it_is_no_reason_to_try_again(hub, init, request_kind):
    hub.refusals[request_kind] = [(403, {})]
    assert "refuses org/tiny-GGUF (HTTP 403)" in init("org/tiny-GGUF", code=2).err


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
        ("small-Q4_K_M.gguf", "mmproj-large-Q8_0.gguf mmproj-small-F16.gguf", "mmproj", "mmproj-small-F16.gguf"),
        ("m-Q4_K_M.gguf", "mtp-m-Q4_0.gguf mtp-m-Q4_K_M.gguf", "mtp-", "mtp-m-Q4_K_M.gguf"),
    ],
    ids=[
        "nearest in bits",
        "nearest folder",
        "another model's folder",
        "its own of two models",
        "a head of the same tag",
    ],
)
def test_a_sidecar_is_chosen_by_llama_cpps_rule(model, others, mark, expected):
    assert HubReference("org/m", "Q4_K_M").sidecar([model, *others.split()], model, mark) == expected


def test_import_takes_a_name_as_its_model(box, hub, new_server):
    box.run("import", "-", "--name", "p", "--model", "org/tiny-GGUF", input=f"{new_server} -m /m.gguf -c 512")
    assert written(box)["model"] == f"{SNAPSHOT}/tiny-Q8_0.gguf"


@pytest.fixture
def fetch(box, hub, monkeypatch):
    """`local_copy` in this process, where sizes and waits can be changed."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return lambda typed, **env: download.local_copy(HubReference.parse(typed, box.env | env), box.env | env)


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("https://huggingface.co/o/m/blob/main/m-Q2_K.gguf", {"file": "m-Q2_K.gguf"}),
        ("hf.co/o/m/resolve/main/a/m-00002-of-00003.gguf?download=true", {"file": "a/m-00001-of-00003.gguf"}),
        ("https://huggingface.co/o/m?show_file_info=a%2Fm-Q2_K.gguf", {"file": "a/m-Q2_K.gguf"}),
        ("https://huggingface.co/o/m/tree/main", {}),
        ("https://huggingface.co/o/m/tree/v2/UD-Q2_K_XL/", {"subfolder": "UD-Q2_K_XL/", "revision": "v2"}),
        ("hf://o/m/m-Q2_K.gguf", {"file": "m-Q2_K.gguf"}),
        ("https://mirror.example/o/m/tree/main", {}),
    ],
)
def test_a_pasted_address_names_its_file_or_folder(address, expected):
    assert HubReference.parse(address, {"MODEL_ENDPOINT": "https://mirror.example/"}) == HubReference("o/m", **expected)


@pytest.mark.parametrize("address", ["https://other.example/o/m/m.gguf", "https://huggingface.co/datasets/o/m"])
def test_another_address_is_not_taken_for_a_path(address):
    with pytest.raises(BadInput, match="not the address of a model"):
        HubReference.parse(address, {})


def test_an_address_gets_its_own_folder_and_revision_from_the_mirror(box, hub, fetch):
    hub.repos["org/m"] = {"m-Q4_K_M.gguf": b"default", "small/m-Q2_K.gguf": b"old"}
    hub.push("org/m", {"small/m-Q2_K.gguf": b"new"})
    env = {"MODEL_ENDPOINT": box.env["HF_ENDPOINT"] + "/", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    assert fetch("hf.co/org/m/tree/main/small", **env).read_bytes() == b"new"
    assert fetch(f"hf.co/org/m/tree/{COMMIT}/small", **env).read_bytes() == b"old"
    with pytest.raises(BadInput, match="no revision v9"):
        fetch("hf.co/org/m/tree/v9/small")


def test_a_commit_during_a_download_does_not_reach_it(hub, fetch):
    first, second = "m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"
    hub.repos["org/m"] = {first: b"one", second: b"two"}
    hub.on_fetch = lambda _: hub.push("org/m", {second: b"replaced"})
    snapshot = fetch("org/m").parent
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == {first: b"one", second: b"two"}
    assert snapshot.name == (snapshot.parents[1] / "refs/main").read_text() == COMMIT


def test_a_file_too_large_for_one_answer_comes_in_pieces_and_resumes(hub, fetch, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 500)
    monkeypatch.setattr(download, "_PIECE_BYTES", 400)
    hub.longest_answer = 500
    hub.repos["org/m"] = {"m-Q4_K_M.gguf": (data := bytes(range(250)) * 4)}
    hub.on_fetch = lambda _: len(hub.fetched) == 1 and hub.refusals["file"].append((400, {}))
    with pytest.raises(NotNow, match="Can't download"):
        fetch("org/m")
    assert fetch("org/m").read_bytes() == data
    assert [start for _, start in hub.fetched] == [0, 400, 800]


def test_a_busy_hub_is_waited_for_as_it_says_but_not_for_ever(hub, fetch, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    hub.refusals["listing"] = [(429, {"RateLimit": '"api";r=0;t=55'}), (503, {})]
    hub.refusals["file"] = [(503, {"Retry-After": "120"})]
    assert fetch("org/tiny-GGUF").name == "tiny-Q8_0.gguf"
    assert waits == [55, 2, 120]
    hub.repos["org/m"] = {"m-Q4_K_M.gguf": b"weights"}
    hub.refusals["listing"] = [(503, {"Retry-After": "1"})] * 30 + [(500, {})]
    # The library asks about the file once more after it has arrived.
    hub.on_fetch = lambda _: hub.refusals["file"].extend([(429, {})] * 8)
    assert fetch("org/m").read_bytes() == b"weights"
    hub.refusals["listing"] = [(503, {})] * 20
    with pytest.raises(NotNow, match="503"):
        fetch("org/tiny-GGUF:BF16")


def test_without_a_quant_a_cached_one_wins_only_where_the_hub_cannot_be_asked(hub, fetch):
    hub.repos["org/m"] = {"m-IQ1_S.gguf": b"small", "m-Q8_0.gguf": b"large", "m-Q4_K_M.gguf": b"default"}
    fetch("org/m:IQ1_S")
    assert fetch("org/m", HF_ENDPOINT=f"http://127.0.0.1:{free_port()}").read_bytes() == b"small"
    fetch("org/m:Q8_0")
    assert fetch("org/m").read_bytes() == b"default"


def test_init_takes_the_projector_and_the_head_unless_its_flags_decide(box, hub, init, new_server, tiny_glm):
    hub.repos["org/tiny-GGUF"] |= {"mmproj-F16.gguf": b"p", "mtp-tiny-Q8_0.gguf": b"h", "a-mtp-Q8_0.gguf": b"whole"}
    init("org/tiny-GGUF")
    assert [name for name, _ in hub.fetched] == ["mmproj-F16.gguf", "mtp-tiny-Q8_0.gguf", "tiny-Q8_0.gguf"]
    args = written(box)["args"]
    assert (args["--mmproj"][-15:], args["--model-draft"][-18:]) == ("mmproj-F16.gguf", "mtp-tiny-Q8_0.gguf")
    flags = ("--no-mmproj", "-md", tiny_glm, "--metrics=false")
    box.run("init", "q", "--binary", new_server, "--model", "org/tiny-GGUF", "--", *flags)
    assert set(written(box, "q")["args"]) == {"--alias", "--no-mmproj", "-md"}


def test_a_model_that_was_downloaded_alone_gets_the_projector_of_its_own_commit(box, hub, init):
    hub.repos["org/tiny-GGUF"]["mmproj-F16.gguf"] = b"old"
    init("org/tiny-GGUF:Q8_0", "first")
    (projector,) = box.path.rglob("mmproj-F16.gguf")
    projector.resolve().unlink()
    projector.unlink()
    hub.push("org/tiny-GGUF", {"mmproj-F16.gguf": b"new"})
    init("org/tiny-GGUF:Q8_0")
    assert (written(box)["args"]["--mmproj"], projector.read_bytes()) == (str(projector), b"old")
    assert [name for name, _ in hub.fetched].count("tiny-Q8_0.gguf") == 1


def test_what_an_earlier_download_left_behind_is_named_and_kept(box, hub, init):
    (blobs := box.path / ".cache/huggingface/hub/models--org--tiny-GGUF/blobs").mkdir(parents=True)
    (part := blobs / "0123.incomplete").write_bytes(b"an older version")
    assert str(part) in init("org/tiny-GGUF").err
    assert part.exists()

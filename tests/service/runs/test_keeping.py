"""`keep_conversations` on real servers that are started by hand, with `serve`, `wait` and `stop`."""

import contextlib
import random
import shutil
import stat
import threading
import time

import pytest

from glmlaunch.core.conversation import Reuse
from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.launch.admission import Launch
from glmlaunch.launch.targets import resolve
from glmlaunch.service.runs import serving
from glmlaunch.service.runs.conversations import cache_identity
from glmlaunch.service.runs.keeping import Keeper
from glmlaunch.service.runs.ledger import Ledger
from tests.service.conftest import in_background
from tests.support import shim
from tests.support.box import Box, until

RUNG, OTHER_KV, NARROW = "1024/0/f16+none", "1024/0/q8_0+none", "256/0/f16+none"
CONVERSATION = "abc def " * 100
SIDE_REQUEST = "xyz " * 20
KEEP = "keep_conversations = true"


def write_profile(box, server, model, args="", faults=None):
    env = shim.variables(faults or box)
    box.profile(server, model, top=f'{KEEP}\ndefault = "{RUNG}"', args=f"-b = 64\n{args}", tables=f"[env]\n{env}")


@pytest.fixture(scope="module")
def probed(tmp_path_factory, old_server, tiny_glm):
    box = Box(tmp_path_factory.mktemp("keeping"), forks=True)
    write_profile(box, old_server, tiny_glm)
    box.probe(RUNG, OTHER_KV, NARROW)
    box.close()
    return box


@pytest.fixture
def keeping(box, probed, old_server, tiny_glm):
    """The older build, which tells the least of its slots. Its faults are switched in `probed`."""
    write_profile(box, old_server, tiny_glm, faults=probed)
    shutil.copytree(probed.home / "measurements", box.home / "measurements")
    return box


@contextlib.contextmanager
def fault(probed, name):
    shim.switch(probed, name)
    try:
        yield
    finally:
        shim.switch(probed, name, on=False)


def read(client, prompt=CONVERSATION):
    """The number of the prompt's tokens that were not in the cache."""
    return client.post("/completion", {"prompt": prompt, "n_predict": 2, "ignore_eos": True})["timings"]["prompt_n"]


def session(box, *prompts, rung=RUNG):
    """Start, send the prompts and stop. Returns the tokens read for each, and what `status` then says."""
    with box.serving(rung) as (server, client):
        box.run("wait")
        counts = [read(client, prompt) for prompt in prompts]
        started = box.run("status", "--json").json["conversations"]
        box.run("stop")
        assert server.poll() is not None
    return counts, " ".join(started)


def files(box):
    return sorted(box.path.glob(".cache/glmlaunch/*/conversations-*/glmlaunch-*"))


@pytest.mark.slow
def test_a_conversation_outlives_a_restart_on_every_build(box, every_server, tiny_glm):
    write_profile(box, every_server, tiny_glm, args="--cache-ram = 0")
    box.probe(RUNG)
    assert session(box, CONVERSATION)[0][0] > 300
    with box.serving() as (_, client):
        assert "tokens was restored" in box.run("wait").err
        assert "restored" not in box.run("wait").err
        assert read(client, CONVERSATION + "x") < 5
    assert {stat.S_IMODE(file.stat().st_mode) for file in files(box)} == {0o600}
    assert stat.S_IMODE(files(box)[0].parent.stat().st_mode) == 0o700


@pytest.mark.slow
def test_another_speculation_and_micro_batch_keep_it(box, any_server, tiny_glm, new_server):
    write_profile(box, any_server, tiny_glm)
    other = "2048/all/f16+mtp" if any_server == new_server else "2048/all/f16+ngram-simple"
    box.probe(RUNG)
    session(box, CONVERSATION)
    write_profile(box, any_server, tiny_glm, args="-ub = 32")
    box.probe(other)
    assert session(box, CONVERSATION + "x", rung=other)[0][0] < 5


@pytest.mark.slow
def test_a_side_request_does_not_replace_it_and_a_new_conversation_does(keeping):
    session(keeping, CONVERSATION)
    session(keeping, SIDE_REQUEST)
    (again, new), said = session(keeping, CONVERSATION, "ghi jkl " * 100)
    assert again < 5 < new and "kept over a side request" in said
    assert session(keeping, "ghi jkl " * 100)[0][0] < 5
    assert len(files(keeping)) == 1


@pytest.mark.parametrize(("rung", "reason"), [(OTHER_KV, "another KV type"), (NARROW, "longer than this window")])
@pytest.mark.slow
def test_a_launch_that_cannot_read_it_starts_cold_and_leaves_it(keeping, rung, reason):
    session(keeping, CONVERSATION)
    assert reason in session(keeping, SIDE_REQUEST, rung=rung)[1]
    assert session(keeping, CONVERSATION)[0][0] < 5


@pytest.mark.slow
def test_one_that_this_launch_cannot_read_gives_way_at_the_second_stop(keeping):
    session(keeping, CONVERSATION)
    for _ in range(2):
        session(keeping, SIDE_REQUEST, rung=OTHER_KV)
    assert session(keeping, SIDE_REQUEST, rung=OTHER_KV)[0][0] < 5


@pytest.mark.slow
def test_a_prompt_that_the_fork_refused_as_too_long_does_not_replace_it(box, ik_server, tiny_glm):
    write_profile(box, ik_server, tiny_glm)
    box.probe(RUNG)
    session(box, CONVERSATION)
    with box.serving() as (_, client):
        with pytest.raises(RequestFailed):
            read(client, "ghi jkl " * 400)
        box.run("stop")
    assert session(box, CONVERSATION + "x")[0][0] < 5


@pytest.mark.slow
def test_it_outlives_a_pin_a_probe_and_the_end_of_the_pin(keeping):
    session(keeping, CONVERSATION)
    for command in (["pin"], ["probe", NARROW, "--stop-unit"], ["pin", "--off"]):
        keeping.run(*command)
        assert session(keeping, CONVERSATION)[0][0] < 5, command


def test_a_start_that_cannot_keep_conversations_leaves_the_saved_one(keeping, monkeypatch):
    session(keeping, CONVERSATION)
    before, launcher = files(keeping), keeping.launcher()
    monkeypatch.setattr(Reuse, "poor", ["after_restart"])
    monkeypatch.setattr(Launch, "exec", lambda _: None)
    start = serving.await_launch(lambda: (launcher, None))
    serving.become(launcher.home, start)
    assert "Conversations are not kept" in start.warnings[-1]
    assert files(keeping) == before


def test_the_identity_follows_what_decides_a_caches_meaning(box, old_server, new_server, tiny_glm, tiny_qwen):
    def identity(server=old_server, model=tiny_glm, rung=RUNG, **lines):
        box.profile(server, model, **lines)
        launcher = box.launcher()
        return cache_identity(launcher.prepare(resolve(launcher, rung)))

    plain = identity()
    assert identity(rung="512/all/f16+none", args="-ub = 32\n--temp = 0.5\n--cache-ram = 1") == plain
    others = [
        identity(server=new_server),
        identity(model=tiny_qwen),
        identity(rung="1024/0/f16:q8_0+none"),
        identity(args="--rope-freq-base = 500"),
        identity(tables="[env]\nLLAMA_ARG_ROPE_FREQ_BASE = 500"),
        identity(tables="[env]\nLLAMA_ATTN_ROT_DISABLE = 1"),
        identity(args=f'--lora = "{tiny_qwen}"'),
    ]
    assert plain not in others


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: data[:9999] + b"12345" + data[10004:]])
def test_a_damaged_file_is_never_restored(keeping, spoil):
    session(keeping, CONVERSATION)
    (file,) = files(keeping)
    file.write_bytes(spoil(file.read_bytes()))
    (count,), said = session(keeping, CONVERSATION)
    assert count > 300 and "damaged or cut short" in said


def test_a_slot_that_a_client_has_taken_is_left_to_it(keeping):
    session(keeping, CONVERSATION)
    with keeping.serving() as (_, client):
        read(client, SIDE_REQUEST)
        assert "a client had already taken its slot" in keeping.run("wait").err
        assert read(client, SIDE_REQUEST) < 5


@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_conversation(box, every_server, tiny_glm):
    write_profile(box, every_server, tiny_glm)
    box.probe(RUNG)
    session(box, CONVERSATION)
    before = files(box)
    with fault(box, "full-disk"):
        session(box, CONVERSATION + SIDE_REQUEST)
    assert files(box) == before
    (count,), said = session(box, CONVERSATION)
    assert count < 5 and "full disk" in said


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slow-disk", "spin"])
def test_a_save_that_does_not_end_does_not_stop_the_stop(keeping, probed, name):
    with keeping.serving() as (server, client):
        read(client)
        with fault(probed, name):
            in_background(read, client)
            time.sleep(0.3)
            assert "took too long" in keeping.run("stop", "--save-timeout", 1).err
        assert server.poll() is not None
    assert not files(keeping)
    assert keeping.run("status", "--json").json["stops"] == {"stopped": 1}


@pytest.mark.slow
def test_a_save_waits_for_the_running_answer_but_not_for_long(keeping, probed):
    for limit_s, outcome in ((1, "still busy with an answer"), (60, "tokens was saved")):
        with keeping.serving() as (_, client), fault(probed, "slow-batch"):
            in_background(client.complete, CONVERSATION, 40)
            until(lambda: client.get("/slots")[0]["is_processing"])
            assert outcome in keeping.run("stop", "--save-only", "--save-timeout", limit_s).err


@pytest.mark.slow
def test_watch_takes_neither_a_slow_save_nor_a_slow_restore_for_a_hang(keeping, probed):
    for command, outcome in (("stop", "tokens was saved"), ("wait", "tokens was restored")):
        with keeping.serving() as (_, client):
            if command == "stop":
                read(client, SIDE_REQUEST)
            watcher = keeping.start("watch", "--stall", 0.5)
            watcher.stderr.readline()
            began = time.monotonic()
            with fault(probed, "slow-disk"):
                assert outcome in keeping.run(command).err
            assert time.monotonic() - began > 2
        assert watcher.wait() == 0


@pytest.mark.slow
def test_a_file_that_kills_the_server_does_so_once(keeping, probed):
    session(keeping, CONVERSATION)
    with keeping.serving(), fault(probed, "fatal-restore"):
        assert "ended while it restored" in keeping.run("wait", code=4).err
    with fault(probed, "fatal-restore"):
        assert "ended while it read the file" in session(keeping)[1]
    assert not files(keeping)


@pytest.mark.slow
def test_killed_at_random_moments_it_starts_and_answers_as_a_cold_server_does(keeping, probed):
    chance, prompt = random.Random(22), "abc def " * 14

    def kill_during(command, server):
        process = keeping.start(command)
        with fault(probed, "slow-disk"):
            next((line for line in process.stderr if "ing the" in line and "conversation" in line), None)
            time.sleep(chance.uniform(0, 0.4) if chance.random() < 0.7 else chance.uniform(0.4, 3))
            for victim in chance.choice([[process], [server], [process, server]]):
                victim.kill()
        assert "Traceback" not in process.communicate()[1]

    with keeping.serving() as (_, client):
        expected = client.complete(prompt, 8).tokens
    for _ in range(6):
        with keeping.serving() as (server, client):
            keeping.run("wait")
            answer = client.complete(prompt, 8, cache_prompt=True)
            assert answer.tokens == expected
            if interrupts_stop := chance.random() < 0.5:
                kill_during("stop", server)
            else:
                keeping.run("stop")
        if not interrupts_stop:
            with keeping.serving() as (server, _):
                kill_during("wait", server)
    # Which of the kills cost the conversation depends on their timing. After them it is kept as before.
    session(keeping, prompt)
    assert session(keeping, prompt)[0][0] < 5
    assert len(files(keeping)) == 1


def test_the_files_follow_a_rename_and_go_with_the_profile(keeping):
    session(keeping, CONVERSATION)
    keeping.run("profile", "rename", "p", "q")
    assert session(keeping, CONVERSATION)[0][0] < 5
    assert len(files(keeping)) == 1
    assert "saved conversations" in keeping.run("profile", "remove", "q", "--yes").err
    assert not files(keeping)


@pytest.mark.slow
def test_the_profiles_own_slot_folder_is_used_and_only_our_files_leave_it(keeping, probed, old_server, tiny_glm):
    (folder := keeping.path / "slots").mkdir()
    (folder / "mine.bin").touch()
    write_profile(
        keeping, old_server, tiny_glm, args=f'--slot-save-path = "{folder}"\n--no-slots = true', faults=probed
    )
    session(keeping, CONVERSATION)
    assert session(keeping, CONVERSATION)[0][0] < 5
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.glob("glmlaunch-*")] == [0o600]
    keeping.run("profile", "remove", "p", "--yes")
    assert [file.name for file in folder.iterdir()] == ["mine.bin"]


@pytest.mark.slow
def test_turning_it_off_deletes_the_files_and_writes_no_more(keeping):
    session(keeping, CONVERSATION)
    path = keeping.home / "profiles/p.toml"
    path.write_text(path.read_text().replace(KEEP, ""))
    assert session(keeping, CONVERSATION)[0][0] > 300
    assert not files(keeping)


@pytest.mark.slow
def test_a_request_whose_answer_the_fork_lost_is_sent_again(keeping):
    """No fault can be put into that race, so the first request here just never returns."""
    answers = iter([threading.Event().wait, lambda: "the second"])
    with keeping.serving() as (process, client):
        ledger = Ledger.of(keeping.launcher().home, "p")
        keeper = Keeper(ledger, ledger.runs[-1], Server.under(process.pid), None)
        keeper.deadline = time.monotonic() + 30
        assert keeper._await(client, 0, lambda: next(answers)()) == "the second"


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["", "--kv-unified = true"], ids=["own windows", "one pool"])
def test_each_slot_comes_back_and_a_second_wait_leaves_them(box, new_server, tiny_glm, pool):
    write_profile(box, new_server, tiny_glm, args=f"-np = 3\n--cache-ram = 0\n{pool}")
    box.probe(rung := "3072/0/f16+none")
    prompts = CONVERSATION, "ghi jkl " * 100
    session(box, *prompts, rung=rung)
    with box.serving(rung) as (_, client):
        box.run("wait")
        box.run("wait")
        assert [read(client, prompt) for prompt in prompts] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("build", ["old_server", "new_server"])
def test_a_hybrid_model_with_drafts_answers_the_same_after_a_restore(box, request, tiny_qwen, build):
    write_profile(box, request.getfixturevalue(build), tiny_qwen)
    box.probe(rung := "1024/0/f16+mtp")
    session(box, CONVERSATION, rung=rung)
    with box.serving(rung) as (_, client):
        box.run("wait")
        prompt = CONVERSATION + SIDE_REQUEST
        assert client.complete(prompt, 8, cache_prompt=True).tokens == client.complete(prompt, 8).tokens

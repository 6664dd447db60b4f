"""A launch of ik_llama.cpp, read without its binary."""

import pytest

RUN = "llama-server -m /m.gguf -c 512"


def words_of(found):
    return [" ".join(flag.words) for flag in found.flags]


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(f"{RUN} -rtr", id="a flag of its own"),
        pytest.param(f"{RUN} --spec-type mtp:n_max=2", id="a value of its own"),
        pytest.param(f"/srv/ik_llama.cpp/build/bin/{RUN}", id="its folder"),
        pytest.param("docker run ghcr.io/ikawrakow/ik-llama-cpp:cpu-server -m /m.gguf", id="its image"),
    ],
)
def test_the_fork_is_named(read, line):
    reading = read(line)
    assert reading.launches[0].engine == "ik_llama.cpp"
    assert any("ik_llama.cpp" in note.text for note in reading.warnings)


def test_a_model_in_the_forks_folder_says_nothing_of_the_engine(launch):
    assert launch("llama-server -m /srv/ik_llama.cpp/models/m.gguf").engine == "llama.cpp"


@pytest.mark.parametrize(
    ("flags", "rung", "kept"),
    [
        pytest.param("-mtp --draft-max 3 --draft-p-min 0.5", "mtp3", ["--draft-p-min 0.5"], id="the older spelling"),
        pytest.param("--spec-type mtp:n_max=3,p_min=0.5", "mtp3", ["--draft-p-min 0.5"], id="the newer spelling"),
        pytest.param("-mtp", "mtp16", ["--draft-p-min 0.75"], id="its defaults"),
        pytest.param("-rtr -md /d.gguf --draft-max 4 --draft-p-min 0", "draft-simple4", None, id="a draft model"),
        pytest.param("--spec-type ngram-mod:ngram_size_n=8", "ngram-mod", ["--spec-ngram-size-n 8"], id="n-grams"),
    ],
)
def test_speculation_becomes_the_rung(launch, flags, rung, kept):
    found = launch(f"{RUN} {flags}")
    assert str(found.rung) == f"512/0/f16+{rung}"
    assert kept is None or words_of(found) == kept


@pytest.mark.parametrize("flags", ["-rtr --spec-type ngram-mod --draft-max 64", "--spec-type ngram-mod:n_max=64"])
def test_the_length_of_ngram_drafts_is_kept(launch, flags):
    assert "--spec-ngram-n-max 64" in words_of(launch(f"{RUN} {flags}"))


def test_its_own_flags_are_kept_with_their_values(launch):
    found = launch(f"{RUN} -ctk q8_KV -mla 3 -amb 512 -ser 6,1 -rtr -ot exps=CPU --lora-scaled /l.gguf 0.5")
    assert str(found.rung) == "512/0/q8_kv:f16+none"
    assert words_of(found) == [
        "--mla-use 3", "--attention-max-batch 512", "--smart-expert-reduction 6,1", "--run-time-repack",
        "--override-tensor exps=CPU", "--lora-scaled /l.gguf 0.5",
    ]  # fmt: skip


def test_a_variable_beats_a_flag(launch):
    assert launch(f"LLAMA_ARG_CTX_SIZE=256 {RUN} -rtr").ctx == 256


def test_the_last_count_of_cpu_layers_wins(launch):
    assert launch(f"{RUN} -rtr -ncmoe 9 -ncmoe 2").n_cpu_moe == 2


def test_its_workers_are_warned_of(read):
    assert any("Workers need llama.cpp" in note.text for note in read(f"{RUN} -rtr --rpc 127.0.0.1:1").warnings)

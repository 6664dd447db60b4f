"""What bash can't tell us: unknown values, wrappers, containers and tables."""

import pytest

from glmlaunch.errors import BadInput
from glmlaunch.flags import Flag

RUN = "llama-server -m /m.gguf"


@pytest.mark.parametrize(
    ("script", "name", "value"),
    [
        (f"C=$(free-vram)\n{RUN} -c $C", "C", "4096"),
        (f"C=$(free-vram)\nD=$((C * 2))\n{RUN} -c $D", "C", "2048"),
        (f"{RUN} -c $(pick)", "LINE_1", "4096"),
        (f"{RUN} -c $CTX", "CTX", "4096"),
        (f'{RUN} -c "${{CTX:?needed}}"', "CTX", "4096"),
        (f'C="$1"\n{RUN} -c $C', "1", "4096"),
        (f'V=$(vram)\nif [ "$V" -gt 20 ]; then C=4096; else C=1; fi\n{RUN} -c $C', "V", "24"),
        (f"if has-gpu; then {RUN} -c 4096; else {RUN} -c 1; fi", "LINE_1", "true"),
        (f'if ! has-gpu; then a=(-c 1); else a=(-c 4096); fi\n{RUN} "${{a[@]}}"', "LINE_1", "true"),
        (f"f() {{ has-gpu && return; C=1; }}\nC=4096; f\n{RUN} -c $C", "LINE_1", "true"),
        (f"H=$(hostname)\ncase $H in big) C=4096;; *) C=1;; esac\n{RUN} -c $C", "H", "big"),
        (f"read -rp 'Context? ' C\n{RUN} -c ${{C:-1}}", "C", "4096"),
    ],
)
def test_unknown_value_is_named_and_can_be_set(launch, script, name, value):
    with pytest.raises(BadInput, match=f"line 1: {name} can't be known") as refusal:
        launch(script)
    assert f"--set {name}=" in refusal.value.hint
    assert launch(script, settings={name: value}).ctx == 4096


def test_unknowns_that_never_reach_the_launch_are_no_error(launch):
    found = launch(f"""
        set -euo pipefail
        die() {{ echo "$*" >&2; exit 1; }}
        LOG=/var/log/$(date +%F).log
        [ -f /m.gguf ] || die missing
        command -v numactl >/dev/null || die "no numactl"
        if pgrep llama-server; then pkill llama-server; sleep 2; fi
        until nvidia-smi; do tries=$((tries + 1)); sleep 1; done
        export LD_LIBRARY_PATH=/opt/lib:$LD_LIBRARY_PATH
        llama-server --version
        while true; do {RUN} -c 4096 $EXTRA "$@" 2>&1 | tee "$LOG"; sleep 5; done &
        for i in $(seq 1 60); do curl -s localhost:8080/health && break; sleep 1; done
    """)
    assert (found.ctx, found.flags, found.env) == (4096, (), {"LD_LIBRARY_PATH": "/opt/lib"})


def test_script_that_needs_an_argument_says_so(launch):
    script = f'case "$1" in start) {RUN} -c 8;; stop) pkill llama-server;; *) exit 1;; esac'
    with pytest.raises(BadInput) as refusal:
        launch(script)
    assert "--set 1=" in refusal.value.hint
    assert launch(script, settings={"1": "start"}).ctx == 8


def test_nothing_is_executed(launch, tmp_path):
    assert launch(f"touch @DIR@/a; X=$(touch @DIR@/b); echo >@DIR@/c; {RUN}").model == "/m.gguf"
    assert [path.name for path in tmp_path.iterdir()] == ["start.sh"]


def test_optional_settings_file_is_read_when_it_is_there(launch):
    script = f"C=1\nif [ -f local.env ]; then . ./local.env; fi\n{RUN} -c $C"
    assert launch(script).ctx == 1
    assert launch(script, beside={"local.env": "C=2"}).ctx == 2
    assert launch(f"export $(grep -v '^#' local.env | xargs)\n{RUN} -c $C").ctx == 2


def test_missing_sourced_file_is_refused_until_its_values_are_set(launch):
    script = f"source /nowhere/llm.env\n{RUN} -c ${{C:-1}}"
    with pytest.raises(BadInput, match=r"line 1: /nowhere/llm\.env"):
        launch(script)
    assert launch(script, settings={"C": "2"}).ctx == 2


def test_wrappers_folder_and_path(launch):
    found = launch(
        """
        cd /srv/llm
        export PATH=/opt/bin:$PATH CUDA_VISIBLE_DEVICES=1
        sudo -E -u op nohup nice -n 5 stdbuf -oL taskset -c 0-7 llama-server -m m.gguf --mmproj ../p.gguf &
    """,
        environ={"PATH": "/bin"},
    )
    assert found.wrapper == ("nice", "-n", "5", "taskset", "-c", "0-7")
    assert (found.folder, found.model, found.search_path) == ("/srv/llm", "/srv/llm/m.gguf", "/opt/bin:/bin")
    assert (found.flags, found.env) == ((Flag("--mmproj", ("/srv/p.gguf",)),), {"CUDA_VISIBLE_DEVICES": "1"})


def test_flags_below_a_comment_are_reported(read):
    reading = read(f"{RUN} \\\n# -c 1 \\\n  --jinja --api-key hunter2")
    assert [note.place.line for note in reading.warnings if "--jinja" in note.text] == [3]
    assert "hunter2" not in repr(reading)


def test_docker_run(launch, tmp_path):
    found = launch("""
        docker run --rm -it --gpus all $MORE -v "$PWD/models":/models:ro -p 127.0.0.1:9000:8080 \\
          -e LLAMA_ARG_CTX_SIZE=512 \\
          ghcr.io/ggml-org/llama.cpp:server-cuda -m /models/a.gguf --lora /models/l.gguf --port 8080
    """)
    assert (found.binary, found.model, found.host_model) == (None, "/models/a.gguf", f"{tmp_path}/models/a.gguf")
    assert (found.ctx, found.port, found.host_address, found.host_port) == (512, 8080, "127.0.0.1", 9000)
    assert found.flags == (Flag("--lora", (f"{tmp_path}/models/l.gguf",)),)


def test_table_gives_each_combination_its_own_flags(read):
    reading = read(f"""
        C=${{C:-8192}} N=${{N:-4}}
        args=(-c $C -ncmoe $N --jinja)
        key="$C:$N"
        case $key in
          8192:4) args+=(--spec-type draft-mtp --spec-draft-n-max 2 --spec-draft-p-min 0.5) ;;
          "4096:2") export GGML_CUDA_DISABLE_GRAPHS=1 ;;
          1024:*) ;;
          *) echo no >&2; exit 2 ;;
        esac
        {RUN} "${{args[@]}}"
    """)
    (found,) = reading.launches
    assert [(row.label, str(row.rung), [flag.values for flag in row.flags], row.env) for row in found.rungs] == [
        ("8192:4", "8192/4/f16+mtp", [("0.5",)], ()),
        ("4096:2", "4096/2/f16+none", [], (("GGML_CUDA_DISABLE_GRAPHS", "1"),)),
    ]
    assert found.flags == (Flag("--jinja"),)
    assert any("1024:*" in note.text for note in reading.left_out)


def test_named_presets_are_a_table_and_a_check_of_one_setting_is_not(launch):
    presets = f'case "${{1:-long}}" in long) C=9 N=2;; fast) C=3 N=1;; *) exit 1;; esac\n{RUN} -c $C -ncmoe $N'
    assert [(row.label, row.rung.ctx) for row in launch(presets).rungs] == [("long", 9), ("fast", 3)]
    assert launch(f"K=f16; case $K in f16|q8_0) ;; *) exit 1;; esac\n{RUN} -c 9 -ctk $K").rungs is None

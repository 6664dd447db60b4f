"""What bash can't tell us: unknown values, wrappers, containers and tables."""

import pytest

from glmlaunch.core.flags import Flag
from glmlaunch.errors import BadInput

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


MTP = "--spec-type draft-mtp --spec-draft-n-max 2"
ARMS = f"9/2) S='{MTP}';; 3/1) S=;;"
TABLES = {
    "nested": f"""case $C in
        9) case $N in 2) S='{MTP}';; *) exit 1;; esac;;
        3) case $N in 1) S=;; *) exit 1;; esac;;
        *) exit 1;; esac""",
    "under a verb": f"case ${{1:-start}} in start) case $C/$N in {ARMS} *) exit 1;; esac;; stop) exit;; *) exit; esac",
    "set -e": f"set -e; check() {{ case $C/$N in {ARMS} *) return 1;; esac; }}; check",
    "arguments": f'check() {{ case "$1/$2" in {ARMS} *) exit 1;; esac; }}; check "$C" "$N"',
    "locals": f'check() {{ local c=$1 n=$2; case "$c/$n" in {ARMS} *) exit 1;; esac; }}; check "$C" "$N"',
    "output": f'pick() {{ case $1 in {ARMS} *) return 1;; esac; echo "$S"; }}; S=$(pick "$C/$N") || exit 1',
    "own arguments": f"set_n() {{ N=$1; }}; C=${{1:-9}}; set_n ${{2:-2}}; case $C/$N in {ARMS} *) exit 1;; esac",
    "a function's $1": f'use() {{ N=$1; }}; case ${{1:-a}} in a) C=9 S="{MTP}"; use 2;; b) C=3; use 1;; *) exit; esac',
}


@pytest.mark.parametrize("shape", TABLES)
def test_table_in_any_shape(launch, shape):
    found = launch(f"C=${{C:-9}} N=${{N:-2}} S=\n{TABLES[shape]}\n{RUN} -c $C -ncmoe $N $S")
    assert [(str(row.rung), row.is_default) for row in found.rungs] == [("9/2/f16+mtp", True), ("3/1/f16+none", False)]


def test_guard_that_cannot_be_traced_to_the_launch_invents_no_rung(launch):
    check = f"check() {{ local c=$(($1)) n=$(($2)); case $c/$n in {ARMS} *) exit 1;; esac; }}"
    assert launch(f"{check}; check 9 2\n{RUN} -c 9 -ncmoe 2 $S").rungs is None


def test_table_without_a_default(read):
    reading = read(f'case "$1/$2" in {ARMS} *) exit 1;; esac\nnohup {RUN} -c $1 -ncmoe $2 $S')
    (found,) = reading.launches
    assert (found.ctx, found.spec_type, found.model) == (None, None, "/m.gguf")
    assert [(str(row.rung), row.is_default) for row in found.rungs] == [("9/2/f16+mtp", False), ("3/1/f16+none", False)]
    assert any("nohup" in note.text for note in reading.left_out)


def test_unknown_value_counts_in_a_row_of_a_table_and_not_in_any_arm(launch):
    script = f"C=9 N=2\ncase $C/$N in 9/2) T=1;; 3/1) T=$(nproc);; *) exit;; esac\n{RUN} -c $C -ncmoe $N -t $T"
    with pytest.raises(BadInput, match="line 2: T can't be known"):
        launch(script)
    assert launch(f"case ${{1:-a}} in a) {RUN} -c 1;; b) {RUN} -c $(pick);; *) exit;; esac").ctx == 1


def test_script_that_set_e_stops_says_where(launch):
    with pytest.raises(BadInput, match="line 2: This command fails"):
        launch(f"set -e\n[ 1 = 2 ]\n{RUN}")


@pytest.mark.parametrize(
    ("command", "file"),
    [("cat /k", "/k"), ("head -n 1 /k", "/k"), ("head -1 </k", "/k"), ("head -c 8 /k", None), ("ls | head -n 1", None)],
)
def test_key_is_a_file_only_where_it_is_that_file(launch, command, file):
    assert [secret.file for secret in launch(f'{RUN} --api-key "$({command})"').secrets] == [file]

"""Each script is run by real bash against a stub, and read; the words and variables must agree."""
# ruff: noqa: E501

import re
import shutil
import subprocess

import pytest

from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.follow import Follower
from glmlaunch.importer.read.found import Place
from glmlaunch.importer.read.invocation import Invocation

SCRIPTS = r"""
a='x  y'; S $a "$a" ''$a"" a\ b 'it'\''s' "q\"\$\n" $'t\tb\x41' "" $"z" é "$"
e=; S $e "$e" ${e:-d} "${e-d}" ${u-a b} "${u:-a b}" ${u:-"a b"} ${e:+x} "${e:+x}" ${e+y} "${u:-'q'}" "${u:-}"
: "${A:=4}" ${B:=$A$A}; S $A $B ${#B} ${u:-${v:-deep}}
p=/a/b.c/d.tar.gz; S ${p##*/} ${p#*/} ${p%.*} ${p%%.*} ${p/a/X} ${p//[ab]/X} ${p/#\/a/Y} ${p/%gz} ${p:3:4} ${p: -2}
k=Q8_a; S ${k,,} ${k^^} ${k,} ${k//_/-} ${k:1:-1}; n=k; S ${!n}
n=7; S $((n*1024)) $((2**10+1)) $((-7/2)) $((-7%3)) $((n>3?1:2)) $((1<<4|1)) $((0x10+010+2#11)) $(( (n+1)*$n )) $((!n))
i=1; ((i++)); ((i+=2)); let i=i*2; declare -i j=i+1; ((0 && (i=9))); S $i $j
a=(1 "2 3"); a+=(4); a[5]=6; S "${a[@]}" ${a[@]} "${a[*]}" ${#a[@]} "${a[1]}" "${a[@]:1:2}" "${!a[@]}" "x${a[@]}y"
a=(p q r); i=1; S ${a[-1]} ${a[i]} ${a[$i+1]} "${a[@]/#/-}"; unset 'a[1]'; S "${a[@]}"
a=(); S "${a[@]}" ${a[@]+"${a[@]}"} "${a[@]:-}" end
declare -A m=([long]=131072 ["a b"]=2); k=long; m[x]=3; S ${m[$k]} "${m[a b]}" ${m[x]} ${m[no]:-none}
f() { local v=$1; shift; S "$v" "$@" $#; }; v=outer; f 'a b' c d; S $v
function g { echo "r$1"; return 1; }; x=$(g 1); g 2 >/dev/null || y=failed; S $x $y `g 3`
set -- a 'b c'; for w; do l+=("<$w>"); done; S "${l[@]}" "$*" "${@:2}" "$@"
for i in {1..3} x{a,b}; do [ $i = 2 ] && continue; [ $i = xb ] && break; l="$l $i"; done; S $l {08..10} a{,b} {x}
for ((i=0; i<3; i++)); do l+=$i; done; n=0; while [ $n -lt 4 ]; do n=$((n+1)); done; until ((n>5)); do ((n++)); done; S $l $n
for a in 1 2; do for b in 1 2; do [ $b = 2 ] && continue 2; l+=$a$b; done; done; for g in $(seq 0 2); do l+=,$g; done; S $l
case ab in a) r=1;; (a?|z) r=2;& q) r+=3;;& *b) r+=4;; *) r=5;; esac; case '*' in "*"x|done) s=1;; \*) s=2; esac; S $r $s
if false; then r=1; elif ! true; then r=2; elif [ a != b -a ! -z x ]; then r=3; else r=4; fi; S $r
v=glm-4; [[ $v == glm* && ( 1 -gt 2 || $v != "glm*" ) ]] && a=1; [[ $v =~ ^([a-z]+)-([0-9])$ ]] && S $a ${BASH_REMATCH[2]}
[ -z "$u" ] && [ "$u" != 1 ] || r=no; [[ -n ${u:-} ]] || r+=e; [ "$u" ] || r+=f; test 2 -ge 2 && r+=g; S $r
false && a=1 || b=2 && c=3; (d=4); e=5 | true; { f=6; }; S "${a-}$b$c${d-}${e-}$f"
S -a \⏎ `# note` \⏎ -b c\⏎d 2>&1 -e >>log -f#g # -h
S a \⏎# b \⏎ -c
export GGML_A=1 GGML_B; GGML_B=2; GGML_C=3; export GGML_D=4; unset GGML_D; GGML_E=5 env -u GGML_A GGML_F=6 S
set -a; GGML_A=1; set +a; GGML_B=2; GGML_C=3 true; f() { S; }; GGML_D=4 f
D=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd); cd "$D/sub"; S "$D" "$PWD" "$(basename "$0" .sh)" "${0%/*}" ~/m
S "$(dirname "$(readlink -f "$0")")" "$(realpath sub/..)" sub/*.gguf 'sub/*.gguf' blk.*=CPU
. ./sub/lib.sh one; helper; S $FROM_LIB
t=$(cat <<EOF⏎a $HOME⏎ "b"⏎EOF⏎); cat >/dev/null <<'X'⏎S not this )⏎X⏎S "$t"
IFS=, read -ra p <<< "a,b c,d"; IFS=/ read -r x y <<< "1/2/3"; S "${p[@]}" $x $y; IFS=:; v=a::b; S $v "${p[*]}"
c="S -x 'a b'"; eval "$c"; printf -v z '%s-%03d' a 7; S $z "$(printf '%s,' a b)"
bash -c 'llama-server "$1" $0' zero 'o ne'; nohup llama-server bg >/dev/null 2>&1 & wait
main() {⏎  local -a o=(⏎    -a 1 # why⏎    -b "$(echo 2)"⏎  )⏎  time S "${o[@]}" |⏎ cat⏎}⏎main "$@"
set -- --ctx 5 -v; while [[ $# -gt 0 ]]; do case $1 in --ctx) c=$2; shift 2;; *) r+=("$1"); shift;; esac; done; S $c "${r[@]}"
set -e; f() { return 1; }; f || a=1; ! f; false && b=1; true && false && c=1; if f; then :; fi; x=$(false; echo 2); S $a $x; f; S late
set -e; set +e; false; x=$(false) || y=failed; S $y; set -o errexit; x=$(false); S late
set -- -vc 5 -n7 -x -- -v r; while getopts :vc:n: o; do l+=("$o"); [[ $o == [cn] ]] && l+=("$OPTARG"); done; shift $((OPTIND-1)); S "${l[@]}" "$@"
while getopts a: o; do S no; done; OPTIND=1; getopts :a: o -a; S $o $OPTIND
shopt -s extglob⏎for v in 128 12k q8_0 ''; do case $v in +([0-9])) l+=n;; +([0-9])?(k|K)) l+=k;; @(q8|q5)_*) l+=q;; !(x)) l+=o;; esac; done; [[ abab == *(ab|a) && a != !(a) ]] && S $l
declare -A m=([1/a]=x); k=1/a; a=(p); [[ -v m[$k] ]] && l+=1; [[ -v m[no] ]] && l+=2; [[ -v a[0] && ! -v a[1] && -v k ]] && l+=3; S $l
exec llama-server first; S second
""".strip().splitlines()

STUB = """#!/bin/bash
printf '%s\\0' "$@" $(env | grep ^GGML_ | sort) END >>"$RECORD"
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_reader_agrees_with_bash(script, tmp_path):
    script = re.sub(r"\bS\b", "llama-server", script).replace("⏎", "\n")
    for name, text in {
        "bin/llama-server": STUB,
        "sub/lib.sh": 'FROM_LIB=$1; helper() { FROM_LIB+="+"; }; return; FROM_LIB=late',
        "sub/m.gguf": "",
        "run.sh": script,
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    path, record = str(tmp_path / "run.sh"), tmp_path / "record"
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "HOME": "/home/op", "RECORD": str(record)}
    subprocess.run(["bash", path], cwd=tmp_path, env=env, capture_output=True, timeout=20)

    start = Place(path, 1)
    follower = Follower(Context({}, env, None), str(tmp_path), inherits=True)
    words = []
    for launch in follower.script(script, start, Invocation((path,), start)):
        words += [*launch.words[1:], *sorted(f"{name}={value}" for name, value in launch.env.items()), "END"]
    assert words == record.read_text().split("\0")[:-1]

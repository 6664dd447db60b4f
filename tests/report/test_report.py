import csv
import io
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from glmlaunch.core.measurement import Audit, Failure, Measurement, Tuning, kld_text
from glmlaunch.core.overlay import Overlay
from glmlaunch.core.setup import Gpu
from glmlaunch.export.confidential import Redactor
from glmlaunch.launch.targets import resolve
from glmlaunch.report import markdown
from glmlaunch.report.outline import Table

ROOT = Path(__file__).parents[2]
KEY = "sk-never-in-a-file-0123"
HOSTILE = '=1+1;@SUM(A1) <script>alert(1)</script> <img src="//x"> | [a](//x) *b* `c` $\\x$ &amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def rendered(text):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text))


def sheet(text, **options):
    return list(csv.DictReader(io.StringIO(text), **options))


def test_reported_ladder_in_every_format_without_its_build_or_model(box):
    rungs = box.run("rungs", "--home", ROOT, "--json").json
    rows = sheet(box.run("report", "--home", ROOT, "--format", "csv").out)
    for column in ("rung", "status", "vram_mib", "decode_tps"):
        assert [row[column] for row in rows] == [str(rung[column] or "") for rung in rungs]
    assert {(row["method"], row["vram_total_mib"]) for row in rows} == {("reported", "32607")}
    text = box.run("report", "--home", ROOT).out
    assert "| 131072/93/q5_1+mtp | long | reported, selected | 31,000 | 7.02 |" in text
    assert "glmlaunch did not measure them" in text
    box.run("report", "--home", ROOT, "--output", "out/ladder.html")
    page = Page((box.path / "out/ladder.html").read_text())
    assert page.tags.count("svg") == 2
    assert page.texts.count("failed: mtp-context") == 2
    assert any("the limit, 32,607 MiB" in text for text in page.texts)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    ids = [value for name, value in page.attributes if name == "id"]
    assert len(ids) == len(set(ids))


def test_full_probe_and_audit_fill_every_plot(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    (row,) = box.run("probe", "1024/0/f16+mtp", "--tokens", "8", "--json").json
    audit = box.run("audit", "1024/0/f16+mtp", "--only", "divergence", "--json").json["checks"]["divergence"]
    page = Page(box.run("report", "--format", "html").out)
    assert page.tags.count("svg") == 5
    assert f"{row['session_s']:,.1f} s at depth {row['session_depth']:,}, recommended" in page.texts
    assert f"{row['session_s']:,.1f}" in page.texts
    assert {"over 2.0", "Audit of 1024/0/f16+mtp", f"{audit['positions']:,}", *row["depths"]} <= set(page.texts)
    (line,) = sheet(box.run("report", "--format", "csv").out)
    assert float(line["decode_tps"]) == pytest.approx(row["decode_tps"], abs=1e-4)
    assert float(line["session_s"]) == pytest.approx(row["session_s"], abs=1e-4)
    assert float(line["reuse_next_turn"]) == pytest.approx(row["reuse"]["next_turn"], abs=1e-4)
    assert (line["method"], line["audit"], line["tools"]) == ("full probe", "pass", "unsupported")
    assert "Probe: The chat template drops tools" in line["warnings"]


@pytest.mark.slow
def test_an_audit_shows_even_where_the_rung_was_never_probed(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    box.run("audit", "512/0/f16+mtp", "--only", "divergence")
    page = Page(box.run("report", "--format", "html").out)
    assert "Audit of 512/0/f16+mtp" in page.texts
    assert "build files" in page.texts
    assert any(text.startswith("No launch can be recommended") for text in page.texts)
    (path,) = box.records()
    checks = {"stop": {"status": "warn", "detail": "it ran on"}, "copy": {"status": "pass", "detail": "it copied"}}
    changes = {"audit": Audit(verdict="warn", checks=checks), "warnings": ("The window is short.",)}
    box.launcher().records.add(Measurement.from_toml(path.read_bytes(), path).model_copy(update=changes), "")
    (line,) = sheet(box.run("report", "--format", "csv").out)
    assert line["warnings"] == "Audit, stop (warn): it ran on | Audit: The window is short."


@pytest.mark.slow
def test_fidelity_is_set_against_memory(box, old_server, tiny_qwen):
    box.profile(old_server, tiny_qwen)
    _, coarse = box.probe("512/0/f16+none", "512/0/q4_0+none")
    page = Page(box.run("report", "--format", "html").out)
    assert {"Fidelity against memory", "peak RAM, MiB", kld_text(coarse["fidelity"]["kld_mean"])} <= set(page.texts)
    line = sheet(box.run("report", "--format", "csv").out)[1]
    assert float(line["kld_mean"]) == pytest.approx(coarse["fidelity"]["kld_mean"], abs=1e-7)
    assert line["fidelity_against"] == "512/0/f16+none"


def test_a_tuned_variant_shows_its_speed_up_and_shares_the_setup(box, old_server, tiny_qwen):
    """Real timings are too noisy to assert, so one real probe is stored again at known multiples of its speed."""
    box.profile(old_server, tiny_qwen)
    box.probe("512/0/f16+none")
    (path,) = box.records()
    probed, labels = Measurement.from_toml(path.read_bytes(), path), {}
    for times, overlay in ((1, None), (2, (("--threads", "2"),)), (0.5, (("--ubatch-size", "64"),))):
        launcher = box.launcher()
        target = resolve(launcher, probed.rung).with_overlay(Overlay.from_stored(overlay or ()))
        changes = {
            "overlay": overlay,
            "setup": launcher.prepare(target).setup,
            "tuning": Tuning(goal="chat", baseline=not overlay),
            "samples": tuple(one.model_copy(update={"decode_ms": one.decode_ms / times}) for one in probed.samples),
        }
        labels[times] = launcher.records.add(probed.model_copy(update=changes), "").label
    lines = {line["target"]: line for line in sheet(box.run("report", "--format", "csv").out)}
    assert [lines[labels[times]]["speedup"] for times in (1, 2, 0.5)] == ["1", "2.0", ""]
    assert lines[labels[2]]["args"] == "'--threads 2"
    texts = Page(box.run("report", "--format", "html").out).texts
    assert "2.00" in texts
    assert any("with the untuned launch: 2.00 times as fast" in text for text in texts)
    assert f"glmlaunch use p {labels[2]}" in texts
    assert [target for target, line in lines.items() if line["recommended"] == "true"] == [labels[2]]
    box.run("use", "--fastest")
    assert [row["target"] for row in box.run("rungs", "--json").json if row["selected"]] == [labels[2]]
    assert texts.index(labels[2]) < texts.index("Variants that lost") < texts.index(labels[0.5])
    assert texts.count("as recorded") == 1


@pytest.mark.parametrize("kind", ["md", "csv", "html"])
def test_names_and_logs_stay_text_and_nothing_private_gets_out(box, measured, kind):
    measured(args=f"--api-key = '{KEY}'")
    path = box.records("p/256*/*.toml")[0]
    old = Measurement.from_toml(path.read_bytes(), path)
    private = f"{box.path}/models/m.gguf /home/alice/x {KEY} https://bob:hunter2@proxy"
    flags = (*old.setup.flags, ("--chat-template-file", "/srv/alice/t.jinja"), ("--api-key-file", "/srv/alice/key"))
    setup = {
        "version": HOSTILE,
        "flags": flags,
        "gpus": (Gpu(device="CUDA0", name=HOSTILE, total_mib=8, uuid="GPU-alice"),),
    }
    failure = Failure(cause="$\\x$<b>", message=f"{HOSTILE} {private}")
    changes = {
        "rung": "128/0/f16+none",
        "outcome": "fail",
        "failure": failure,
        "setup": old.setup.model_copy(update=setup),
    }
    box.launcher().records.add(old.model_copy(update=changes), f"```\n</pre>\x1b[31m{HOSTILE}\n{private}\n")
    text = box.run("report", "--format", kind).out
    assert not [word for word in (KEY, "alice", "hunter2", str(box.path), "\x1b") if word in text]
    assert "~/models/m.gguf" in text
    if kind == "csv":
        for separator in ",;":
            cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
            assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
        assert sheet(text)[-1]["build"].replace("'", "") == HOSTILE
    else:
        page = Page(text) if kind == "html" else rendered(text)
        assert not {"script", "img", "a", "em", "b"} & set(page.tags)
        assert HOSTILE in page.texts
        assert any(f"```\n</pre>?[31m{HOSTILE}" in text for text in page.texts)


@given(st.text("ab1 _*`|\\<>[]()!&#;:~@$.-/", min_size=1).map(str.strip).filter(bool))
def test_any_cell_renders_as_itself(text):
    page = rendered(markdown._table(Table(["h", "i"], [[text, "end"]])))
    assert [piece for piece in page.texts if piece != "\n"] == ["h", "i", text, "end"]
    assert set(page.tags) <= {"table", "thead", "tbody", "tr", "th", "td", "code"}


def test_redaction_keeps_paths_that_only_look_like_a_home(box, measured):
    launcher = box.launcher()
    redact = Redactor(launcher.home, launcher.profile)
    assert (
        redact(f"/root/a /rootfs/b /srv/root/c {box.home}/d /home/e.")
        == "~/a /rootfs/b /srv/root/c $GLMLAUNCH_HOME/d ~"
    )


def test_output_file_and_format(box, measured):
    assert box.run("report", "-o", "a.CSV", "--json").json["format"] == "csv"
    assert len(sheet((box.path / "a.CSV").read_text())) == 2
    assert box.run("report", "--json").json["text"].startswith("# Measured rungs of p")
    assert box.run("report", "--output", "/dev/stdout").out.startswith("# Measured rungs of p")
    profile = box.home / "profiles/p.toml"
    assert "names no format" in box.run("report", "--output", profile, code=2).err
    assert "Did you mean html?" in box.run("report", "--format", "hmtl", code=2).err
    assert "Can't write" in box.run("report", "--output", box.path, "--format", "md", code=2).err


def test_a_pick_with_only_quick_probes_is_called_so(box, measured):
    assert "only quick probes" in box.run("report").out


def test_profile_without_records(box):
    box.profile("/absent/llama-server", "/absent/m.gguf")
    assert "No rung is measured yet" in box.run("report", "--format", "html").out
    assert sheet(box.run("report", "--format", "csv").out) == []


def test_only_html_needs_matplotlib(box, measured):
    def without_matplotlib(*words):
        code = "import sys; sys.modules['matplotlib'] = None; from glmlaunch.cli.main import main; main()"
        return subprocess.run(
            [sys.executable, "-c", code, "report", *words], env=box.env, capture_output=True, text=True
        )

    assert [without_matplotlib("--format", kind).returncode for kind in ("md", "csv")] == [0, 0]
    refusal = without_matplotlib("--output", box.path / "a.html")
    assert (refusal.returncode, "glmlaunch[report]" in refusal.stderr) == (2, True)
    assert not os.path.exists(box.path / "a.html")

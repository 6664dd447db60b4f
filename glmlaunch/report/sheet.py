"""A report for a spreadsheet: a row for each rung, which carries its own setup and method."""

import csv
import io
import re

from glmlaunch.gate.speed import Goal
from glmlaunch.launch.ladder import Row
from glmlaunch.report.facts import Facts, public_settings

_SETUP_COLUMNS = {
    "build": "build", "build_files": "build files", "architecture": "architecture", "weights": "weights",
    "gpu": "GPU", "cpu": "CPU", "ram": "RAM", "driver": "driver", "flags": "flags", "variables": "variables",
    "wrapper": "wrapper",
}  # fmt: skip
COLUMNS = (
    "profile", "rung", "name", "status", "admitted", "selected", "ctx", "n_cpu_moe", "cache_type_k", "cache_type_v",
    "speculation", "vram_mib", "vram_total_mib", "vram_source", "ram_mib", "decode_tps", "decode_min_tps",
    "decode_max_tps", "prefill_tps", "acceptance", "deepest_timed", "decode_deepest_tps", "load_s", "audit", "failure",
    "reason", "method", "prompt_tokens", "slots", "measurement", *_SETUP_COLUMNS, "target", "args",
    "beaten_by", "baseline", "speedup", "agent_speedup", "kld_mean", "kld_p99", "top1_agreement", "fidelity_against",
    "recommended", "use_command", "session_s", "session_depth", "session_decode_tps", "baseline_session_s", "tools",
    "reuse_next_turn", "reuse_after_side_request", "reuse_after_restart", "warnings",
)  # fmt: skip
# A spreadsheet runs a cell that starts with one of these, and in many locales a ; starts a cell too.
_BEFORE_A_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@\uff1d\uff0b\uff0d\uff20])')


def as_csv(facts: Facts) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    for row in facts.rows:
        writer.writerow({column: _cell(value, facts) for column, value in _values(facts, row).items()})
    return text.getvalue()


def _cell(value: object, facts: Facts) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        # A divergence can be a few millionths.
        return round(value, 4 if value >= 0.1 else 7)
    if not isinstance(value, str):
        return value
    return _BEFORE_A_FORMULA.sub("'", facts.redact(value).replace("\n", " | "))


def _values(facts: Facts, row: Row) -> dict[str, object]:
    record, memory, speed, rung = row.record, row.memory, row.speed, row.rung
    slowest, fastest = speed.decode_range or (None, None)
    deepest, speed_there = max(speed.depth_medians.items(), default=(None, None))
    pick = facts.pick if facts.pick and facts.pick.row is row else None
    shared = {column: value for column, value in row.to_json().items() if column in COLUMNS}
    values: dict[str, object] = shared | {
        "profile": facts.profile,
        "args": " ".join(public_settings(row.target.overlay)),
        "ctx": rung.ctx,
        "n_cpu_moe": rung.n_cpu_moe,
        "cache_type_k": rung.cache_type_k,
        "cache_type_v": rung.cache_type_v,
        "speculation": rung.spec and str(rung.spec),
        "vram_source": " ".join(dict.fromkeys(device.source for device in memory.devices)) if memory else None,
        "decode_min_tps": slowest,
        "decode_max_tps": fastest,
        "deepest_timed": deepest,
        "decode_deepest_tps": speed_there,
        "failure": record.failure.cause if record and record.failure else None,
        "recommended": bool(pick),
        "use_command": pick and pick.command,
        "warnings": "\n".join(facts.warnings(row)),
    }
    if row.conversation:
        values |= {f"reuse_{situation}": share for situation, share in row.conversation.reuse}
    for gain in facts.gains:
        if gain.row is row:
            values["baseline"] = gain.baseline.target.typed
            values["baseline_session_s"] = (times := gain.baseline.times(Goal.AGENT)) and times.total_s
            values["speedup" if gain.goal is Goal.CHAT else "agent_speedup"] = gain.ratio.value
    if row.fidelity:
        values |= row.fidelity.model_dump(include={"kld_mean", "kld_p99", "top1_agreement"})
        values["fidelity_against"] = row.fidelity.against
    if record and (number := facts.setup_number(row)):
        values |= {column: facts.setups[number - 1].get(part) for column, part in _SETUP_COLUMNS.items()}
        values["vram_total_mib"] = sum(gpu.total_mib for gpu in record.setup.gpus) or None
        values["method"] = "reported" if record.reported else "quick probe" if record.quick else "full probe"
        values |= {} if record.reported else record.coverage.model_dump(include={"prompt_tokens", "slots"})
    return values

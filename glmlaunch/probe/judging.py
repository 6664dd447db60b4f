"""When a more precise launch shows a model's reference to be wrong, the launches that agreed with it fail too."""

from collections.abc import Iterator
from datetime import UTC, datetime

from glmlaunch.core.measurement import Failure, Fidelity, Measurement, Summary
from glmlaunch.core.rung import Rung
from glmlaunch.gate.differences import build_differences
from glmlaunch.home.references import model_key
from glmlaunch.launch.launcher import Launcher, Prepared


def fail_less_precise(launcher: Launcher, judge: Prepared, found: Fidelity) -> list[str]:
    """Record a failure for each, in every profile, and return their names. It needs no load: their answers are known.

    A launch on another build is left alone, since the build could be what differs. Any later probe decides anew.
    """
    failed = []
    for name in launcher.home.profile_names():
        records = launcher.records if name == launcher.profile.name else launcher.home.records(name)
        agreeing = {(one.label, id(one.setup)): one for one in _agreeing(records.summaries(), launcher, judge)}
        for record in agreeing.values():
            message = f"its output is far from that of the more precise {found.against} ({found.describe()})"
            failure = Measurement(
                kind="probe",
                rung=record.rung,
                name=record.name,
                overlay=record.overlay,
                setup=record.setup,
                time=datetime.now(UTC).replace(microsecond=0),
                outcome="fail",
                failure=Failure(cause="output", message=message),
                fidelity=found,
            )
            records.add(failure, f"No server ran. The probe {record.id} was judged again, against {found.against}.\n")
            failed.append(record.label if records is launcher.records else f"{name} {record.label}")
    return list(dict.fromkeys(failed))


def _agreeing(records: list[Summary], launcher: Launcher, judge: Prepared) -> Iterator[Summary]:
    table = launcher.build.table
    for record in records:
        if record.passed and record.fidelity and Rung.parse(record.rung).kv_bits < judge.target.rung.kv_bits:
            is_same_model = model_key(record.setup, table) == model_key(judge.setup, table)
            if is_same_model and not any(build_differences(record.setup.build, judge.setup.build)):
                yield record

"""`audit`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from glmlaunch.audit.options import DEFAULT_FAIL_GAP, LEAST_POSITIONS, Options, choose_checks, parse_drafts, parse_rate
from glmlaunch.audit.prompts import read_questions
from glmlaunch.audit.result import Report
from glmlaunch.cli import output
from glmlaunch.cli.audit_view import show_report
from glmlaunch.cli.options import (
    HomeOption,
    JsonOption,
    ProfileArgument,
    RungArgument,
    complete_rung,
    profile_and_rung,
    server_flags,
)
from glmlaunch.cli.probe import TimeoutOption
from glmlaunch.cli.progress import showing_progress
from glmlaunch.core.target import Target
from glmlaunch.errors import BadInput, ErrorKind, RunFailed
from glmlaunch.home import Home
from glmlaunch.launch.launcher import Launcher
from glmlaunch.launch.standing import assess
from glmlaunch.probe.session import DEFAULT_TIMEOUT_S

_RUNNING = "Servers that are already up"


def _running(name: str, metavar: str, text: str, least: int | None = None) -> object:
    return typer.Option(name, metavar=metavar, help=text, min=least, rich_help_panel=_RUNNING)


def audit(
    context: typer.Context,
    profile: ProfileArgument = None,
    rung: RungArgument = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="[PROFILE:]RUNG",
            help="Compare the predictions with this rung's. The result does not change what `serve` admits.",
            autocompletion=complete_rung,
        ),
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(metavar="N", min=16, help="Compare predictions after a prompt of N tokens. Default: up to 32k."),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own prompts: text or JSON Lines.")] = None,
    fail_rate: Annotated[
        str | None,
        typer.Option(metavar="R", help="Fail if speculation changes more than this share of tokens, such as 1%."),
    ] = None,
    fail_gap: Annotated[
        float, typer.Option(metavar="G", min=0, help="Fail if a token's log-probability is this far below the best.")
    ] = DEFAULT_FAIL_GAP,
    draft: Annotated[
        str | None, typer.Option(metavar="N,N", help="Compare these draft lengths. Each loads the model again.")
    ] = None,
    positions: Annotated[
        int, typer.Option(metavar="N", min=LEAST_POSITIONS, max=2**18, help="How many generated tokens to compare.")
    ] = LEAST_POSITIONS,
    only: Annotated[str | None, typer.Option(metavar="CHECKS", help="Run only these checks.")] = None,
    skip: Annotated[str | None, typer.Option(metavar="CHECKS", help="Leave these checks out.")] = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_S,
    url: Annotated[str | None, _running("--url", "U", "Audit this server instead of a rung.")] = None,
    reference_url: Annotated[
        str | None, _running("--reference-url", "R", "A server that runs the same model without speculation.")
    ] = None,
    key_file: Annotated[Path | None, _running("--api-key-file", "FILE", "The key. Default: `$LLAMA_API_KEY`.")] = None,
    model: Annotated[str | None, _running("--model", "NAME", "The model, where a server has several.")] = None,
    reference_model: Annotated[
        str | None, _running("--reference-model", "NAME", "The model's name at --reference-url, if it differs.")
    ] = None,
    window: Annotated[int | None, _running("--window", "N", "Use at most this many tokens of context.", 1)] = None,
    slots: Annotated[int | None, _running("--slots", "N", "Its number of slots, if it does not say.", 1)] = None,
    home: HomeOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test whether a rung's KV cache type, quant, build or speculation harms its answers.

    It loads the rung and what it is compared with, one at a time, and also times the gain from speculation. After a
    failed audit, `serve` refuses the rung. Flags after `--` go to the audited rung.
    """
    if not math.isfinite(fail_gap):
        raise BadInput(f"--fail-gap {fail_gap} is not a finite number.", "Give a number of nats, such as 0.5.")
    options = Options(
        checks=choose_checks(only, skip),
        questions=read_questions(prompts) if prompts else (),
        positions=positions,
        fail_gap=fail_gap,
        fail_rate=None if fail_rate is None else parse_rate(fail_rate),
        drafts=() if draft is None else parse_drafts(draft),
        depth=depth,
        timeout_s=timeout,
    )
    place, flags = Home(home), server_flags(context)
    if url is None:
        from glmlaunch.audit.run import against_side, audit_rung, audited_target

        for_url = {"--reference-url": reference_url, "--api-key-file": key_file, "--model": model}
        for_url |= {"--reference-model": reference_model}
        _refuse({**for_url, "--window": window, "--slots": slots}, "goes with --url", "Add --url, or leave it out.")
        if any("://" in word for word in (profile or "", rung or "")):
            raise BadInput("An address is not a profile or a rung.", "Put --url before it.", kind=ErrorKind.USAGE)
        name, typed = profile_and_rung(place, profile, rung)
        launcher = Launcher(place, name, flags=flags)
        target = audited_target(launcher, typed)
        other = None if against is None else against_side(launcher, against)
        with showing_progress() as progress:
            report = audit_rung(launcher, target, options, progress, other)
        closing = _closing(launcher, target, report, advisory=other is not None)
    else:
        from glmlaunch.audit.remote import KEY_VARIABLE, REFERENCE_KEY_VARIABLE, Address, audit_url, read_key

        for_rung = {"A profile or rung": profile, "--draft": draft, "A flag after --": flags or None}
        why = "needs a server that glmlaunch loads itself"
        _refuse({**for_rung, "--against": against, "--depth": depth}, why, "Leave out either that or --url.")
        key = read_key(key_file, place.environ, KEY_VARIABLE)
        address, reference = Address.parse(url, "--url", key, model), None
        if reference_url is not None:
            key = read_key(None, place.environ, REFERENCE_KEY_VARIABLE) or key
            reference = Address.parse(reference_url, "--reference-url", key, reference_model or model)
        with showing_progress() as progress:
            report = audit_url(address, reference, options, progress, window=window, slots=slots)
        closing = []
    for doubt in report.doubts:
        output.warn(doubt)
    if as_json:
        output.document(report.to_json())
    else:
        show_report(report, closing)
    if report.verdict == "fail":
        raise typer.Exit(RunFailed.exit_code)


def _refuse(given: Mapping[str, object], why: str, hint: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise BadInput(f"{name} {why}.", hint, kind=ErrorKind.USAGE)


def _closing(launcher: Launcher, target: Target, report: Report, *, advisory: bool) -> list[str]:
    """Where the record is, and what `serve` will now do."""
    lines = [f"Recorded: {launcher.records.path(target.rung, str(report.measurement))}"]
    if advisory:
        return [*lines, "An audit with --against does not change what `serve` admits."]
    error = assess(launcher, target).refusal
    if error is None:
        return [*lines, f"Start it: {launcher.command_line('serve', target)}"]
    if error.kind == ErrorKind.AUDIT_FAILED:
        return [*lines, f"`serve` now refuses {target.rung}.", error.hint]
    if report.verdict == "fail":
        return [*lines, f"`serve` will refuse {target.rung} with this build and these flags until an audit passes."]
    return [*lines, f"`serve` also needs a passing probe, which an audit does not replace. {error.hint}"]

"""What is known of a launch's conversations today, and what to tell the operator about it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from glmlaunch.core.command import Command
from glmlaunch.core.conversation import Conversation, Reuse
from glmlaunch.core.flags import FlagTable, Role, Setting
from glmlaunch.core.measurement import Summary
from glmlaunch.core.setup import Setup
from glmlaunch.launch.launcher import Prepared

_TEMPLATE_FIX = "Name a template that {} with --chat-template-file in the profile's [args]."
_TOOL_TROUBLE = {
    "unsupported": "The chat template drops tools without an error, so an agent can't use any.",
    "unparsed": "Tool calls come back as plain text, so an agent prints them and runs none.",
    "error": "The server rejects a request with tools, or with a tool's result.",
}


def template_files(command: Command) -> str | None:
    paths = [Path(command.cwd, path) for path in command.values(Setting.TEMPLATE_FILE)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16] if paths else None


def known_conversation(passes: Sequence[Summary], prepared: Prepared) -> Conversation | None:
    """From a pass with today's template. Its reuse is left out if the cache's flags differ."""
    table = prepared.command.table

    def agrees(record: Summary, role: Role) -> bool:
        return _settings(record.setup, table, role) == _settings(prepared.setup, table, role)

    held = [(record, record.conversation) for record in reversed(passes) if record.conversation]
    files = template_files(prepared.command) if held else None
    alike = [
        (record, found) for record, found in held if agrees(record, Role.TEMPLATE) and found.template_files == files
    ]
    # Only a full probe tries the prompt cache with a whole window, so a later quick one does not replace it.
    for record, found in sorted(alike, key=lambda pair: pair[0].quick):
        if agrees(record, Role.PROMPT_CACHE):
            return found
    return alike[0][1].model_copy(update={"reuse": Reuse()}) if alike else None


def _settings(setup: Setup, table: FlagTable, role: Role) -> dict[str, tuple[str, ...]]:
    """A file counts by its content, and not by its path."""
    given = [(table.spec(flag.name), flag.values) for flag in setup.passed_flags]
    given += [(spec, (value,)) for name, value in setup.env.items() if (spec := table.set_by(name))]
    return {spec.name: () if spec.has(Role.PATH) else values for spec, values in given if spec.has(role)}


def conversation_warnings(found: Conversation | None, command: Command) -> list[str]:
    """What would spoil an agent's work, each with its cause and the flag that mends it."""
    if found is None:
        return []
    warnings = []
    if trouble := _TOOL_TROUBLE.get(found.tools or ""):
        jinja = command.table.spec(Setting.JINJA)
        is_off = command.is_off(jinja.name) if jinja.opposite else not command.is_on(jinja.name)
        fix = "Set --jinja in the profile's [args]." if is_off else _TEMPLATE_FIX.format("supports tools")
        warnings.append(f"{trouble} {fix}")
    if found.takes_late_system_message is False:
        warnings.append(
            "The chat template rejects a system message after the first, which some agents send. "
            + _TEMPLATE_FIX.format("allows it")
        )
    if "next_turn" in found.reuse.poor:
        warnings.append(f"Each turn reads {_read_again(found.reuse.next_turn)} again. {_next_turn_fix(command)}")
    elif "after_side_request" in found.reuse.poor:
        lost = _read_again(found.reuse.after_side_request)
        fix = "Raise --cache-ram" if command.table.get(Setting.PROMPT_CACHE) else "Use a build that has --cache-ram"
        warnings.append(
            f"After a side request, such as an agent's request for a title, the next turn reads {lost} again, "
            f"because the prompt cache did not keep it. {fix}."
        )
    return warnings


def _read_again(reused: float | None) -> str:
    return f"{1 - (reused or 0):.0%} of the conversation"


def _next_turn_fix(command: Command) -> str:
    if command.is_off(Setting.REUSE_PROMPT):
        return "Remove --no-cache-prompt from the profile."
    if command.number(Setting.CHECKPOINTS, 1) == 0:
        return "This model can resume only from a checkpoint, so remove --ctx-checkpoints 0 from the profile."
    return (
        "Either the chat template rewrites earlier turns, or this build can't resume this model. "
        "Try another --chat-template-file, --swa-full for a model with a sliding window, or another build."
    )


def shared_pool_warning(command: Command) -> str | None:
    """Slots in one pool each report the whole of it as their window."""
    if command.sure_window >= command.window:
        return None
    return (
        f"The {command.slots} slots share one pool of tokens, and requests that overfill it together all fail. "
        f"One request can use {command.window:,} tokens if it is alone, and {command.sure_window:,} at any time."
    )

"""Whether a server reads long prompts again, and the likely cause. It tells only totals, so this is a judgement."""

from glmlaunch.core.conversation import ENOUGH_REUSE, Conversation, Reuse
from glmlaunch.core.flags import Setting
from glmlaunch.engine.activity import Totals
from glmlaunch.launch.conversation import conversation_warnings
from glmlaunch.launch.prompt_cache import PromptCache

_LONG_TOKENS = 4096
# One conversation with its side requests reads less than this many times its own length.
_TIMES_READ = 2.5
# An agent's session that never loses its cache reuses more than this.
_USUAL_REUSE = 0.9


def rereading(totals: Totals, cache: PromptCache, measured: Reuse) -> str | None:
    """Many different prompts give the same totals, so without a known cause it takes clearer figures."""
    command = cache.command
    if totals.longest < min(_LONG_TOKENS, command.window / 4) or totals.read < _TIMES_READ * totals.longest:
        return None
    share = None if totals.reused is None else totals.reused / (totals.reused + totals.read)
    if command.is_off(Setting.REUSE_PROMPT):
        measured = Reuse(next_turn=0)
    causes = conversation_warnings(Conversation(reuse=measured), command)
    needed_mib = totals.longest * cache.token_mib + cache.checkpoints_mib
    if needed_mib > cache.limit_mib and not (cache.keeps_one and cache.limit_mib):
        causes.append(
            f"The prompt cache is too small for {totals.longest:,} tokens, so that a side request discards the "
            f"conversation. Raise {command.table.spelling(Setting.PROMPT_CACHE)}, as far as RAM allows."
        )
    if share is not None and share < ENOUGH_REUSE:
        causes.append(
            "The client may change the start of its prompt at each step, as a timestamp or a summary does. "
            "`glmlaunch connect` gives settings that avoid that."
        )
    return f"Long prompts are being read again. {causes[0]}" if causes and (share or 0) < _USUAL_REUSE else None

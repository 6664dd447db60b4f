"""Tell a server on which every request fails from one whose clients send bad requests."""

from concurrent.futures import Future

from glmlaunch.engine.activity import Slot
from glmlaunch.engine.answers import require_answer, task_of
from glmlaunch.engine.client import RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.host.background import in_background
from glmlaunch.service.monitor.observer import UNLIMITED_S, Look

_SERVER_ERROR = 500
_TRIES = 2


class FailureCheck:
    """When a client's request seems to have failed, it sends a good one of its own.

    A failure empties its slot, so that request costs no conversation its cache.
    """

    def __init__(self, server: Server, key: str | None, movable_tokens: int) -> None:
        self.server, self.key, self.movable_tokens = server, key, movable_tokens
        self._last: Slot | None = None
        self._asking: Future[str | None] | None = None

    def verdict(self, look: Look) -> str | None:
        """The server's error, once our own requests have failed too. It never waits for an answer."""
        if self._asking:
            if not self._asking.done():
                return None
            error, self._asking = self._asking.result(), None
            return error
        if not look.slots or look.has_work:
            return None
        number, slot = max(enumerate(look.slots), key=lambda pair: -1 if pair[1].task is None else pair[1].task)
        before, self._last = self._last, slot
        if slot.served_a_client and slot != before and self._may_have_failed(slot, before):
            # Naming a slot bypasses the prompt cache of older builds, so it is done only where there is a choice.
            chosen = number if len(look.slots) > 1 and not slot.held else -1
            self._asking = in_background(lambda: self._error(chosen))
        return None

    def _may_have_failed(self, slot: Slot, before: Slot | None) -> bool:
        """Where a build does not tell its tokens, a long prompt that fails leaves the last request's count standing."""
        is_unchanged = slot.tokens is None and before is not None and slot.decoded == before.decoded
        return not slot.held or (is_unchanged and slot.held <= self.movable_tokens)

    def _error(self, slot: int) -> str | None:
        with self.server.client(UNLIMITED_S, self.key) as client:
            for _ in range(_TRIES):
                try:
                    require_answer(client, task_of(self.server.setting), check_output=False, slot=slot)
                    return None
                except RequestFailed as error:
                    if error.status != _SERVER_ERROR:
                        return None
                    message = error.message.rstrip(".")
        return f"every request failed ({message})"

"""Save a server's slots before it stops, and restore them once the next one answers. Neither raises for a failure."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from pathlib import Path
from typing import TypeVar

from glmlaunch.core.flags import Setting
from glmlaunch.engine import slot_files
from glmlaunch.engine.activity import FEW_TOKENS, Properties, Slot
from glmlaunch.engine.answers import ask_slots
from glmlaunch.engine.client import Client, RequestFailed
from glmlaunch.engine.process import Server
from glmlaunch.host.background import in_background
from glmlaunch.host.hashes import checksum
from glmlaunch.launch.prompt_cache import SIDE_REQUEST_TOKENS
from glmlaunch.progress import Progress
from glmlaunch.service.runs.conversations import Index, Saved, Store
from glmlaunch.service.runs.ledger import Ledger, Run

RESTORING = "restoring the saved conversation"
SAVE_S, RESTORE_S = 120, 300
_ANSWER_S = 30
_CRASHED, _DAMAGED = "the last server ended while it read the file", "its file is missing, damaged or cut short"
_TOO_LONG = "The last prompt was longer than the window, so it was not saved."
_UNSEEN = Slot(None, busy=True)
_LOADING = 503
T = TypeVar("T")


class Keeper:
    """The conversations of one run that keeps them. What became of them is noted in the ledger, for `status`."""

    def __init__(self, ledger: Ledger, run: Run, server: Server, key: str | None) -> None:
        self.ledger, self.run, self.server, self.key = ledger, run, server, key
        self.store = Store(ledger.conversations)
        self.folder = Path(server.setting(Setting.SLOT_FOLDER) or self.store.folder)

    def save(self, limit_s: float, progress: Progress) -> None:
        progress.update("saving the conversation")
        self.deadline = time.monotonic() + limit_s
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, lock := os.open(self.store.folder, os.O_RDONLY))
                fcntl.flock(lock, fcntl.LOCK_EX)
                note = self._save_all(stack.enter_context(self.server.client(limit_s, self.key)), limit_s)
        except (OSError, RequestFailed) as error:
            note = f"Nothing was saved: {self._reason(error)}."
        self.ledger.update(self.run, saved=note)
        progress.note(note)

    def _save_all(self, client: Client, limit_s: float) -> str:
        answer_s = min(_ANSWER_S, limit_s / 2)
        answered_by = time.monotonic() + answer_s
        slots, notes = self._slots(client, answer_s), []
        elsewhere = None if self.folder == self.store.folder else str(self.folder)
        index = self.store.read()
        index = index if index.elsewhere == elsewhere else Index(elsewhere=elsewhere)
        self.store.write(index)
        for number, slot in sorted(enumerate(slots), key=lambda pair: pair[1].busy):
            # Without a client's request, a slot holds nothing but what was restored.
            if slot.served_a_client:
                try:
                    new = self._save(client, number, answered_by)
                    kept = self._better(index.slots.get(number), new)
                    index = Index(slots=index.slots | ({number: kept} if kept else {}), elsewhere=elsewhere)
                    notes.append(_TOO_LONG if self._obstacle(new) else _outcome(new, kept))
                except (OSError, RequestFailed) as error:
                    notes.append(f"A conversation was not saved: {self._reason(error)}.")
                self.store.write(index)
        return " ".join(notes) or "There was no new conversation to save."

    def _save(self, client: Client, number: int, begins_by: float) -> Saved:
        path = self.folder / f"{self.store.prefix}{os.urandom(4).hex()}"

        def require_begun() -> None:
            # The server holds a save back until the slot is idle.
            if time.monotonic() > begins_by and not path.stat().st_size:
                raise RequestFailed("the server was still busy with an answer")

        tokens = self._await(client, number, partial(slot_files.save, client, number, path), require_begun)
        checksums = {file.name: checksum(file) for file in self.folder.glob(f"{path.name}*")}
        return Saved(name=path.name, tokens=tokens, identity=self.run.cache_identity or {}, checksums=checksums)

    def _await(
        self, client: Client, number: int, request: Callable[[], T], check: Callable[[], None] | None = None
    ) -> T:
        """ik_llama.cpp can lose the answer to a quick save or restore. An idle slot shows that, and we ask again."""
        asking, looking = in_background(request), None
        while not wait([asking], 1).done:
            if check:
                check()
            if time.monotonic() > self.deadline:
                raise TimeoutError
            if looking is None or looking.done():
                slots = looking.result() if looking and not looking.exception() else None
                if slots and not slots[number].busy and not wait([asking], 1).done:
                    asking = in_background(request)
                looking = in_background(partial(ask_slots, client))
        return asking.result()

    def _better(self, old: Saved | None, new: Saved) -> Saved | None:
        """A far shorter prompt is taken for a side request.

        Of the two doubts about the saved one, that the new one is long and that this launch can't restore it, both
        replace it at once, and either does at the second stop in a row.
        """
        # ik_llama.cpp leaves a prompt in the slot that it refused as too long.
        if new.tokens <= FEW_TOKENS or self._obstacle(new):
            return old
        if old is None or 2 * new.tokens >= old.tokens:
            return new
        doubts = (new.tokens >= SIDE_REQUEST_TOKENS, bool(self._obstacle(old)))
        if not any(doubts):
            return old
        return new if old.was_spared or all(doubts) else old.model_copy(update={"was_spared": True})

    def begin_check(self) -> None:
        """Read the files while the model loads."""
        earlier = [run for run in self.ledger.runs if run.started < self.run.started]
        self.index = self.store.read()
        self.crashed = bool(earlier) and earlier[-1].restored == RESTORING and earlier[-1].cause != "stopped"
        self.checks = {
            number: in_background(partial(self._problem, saved)) for number, saved in self.index.slots.items()
        }

    def _obstacle(self, saved: Saved) -> str | None:
        for part, digest in (self.run.cache_identity or {}).items():
            if saved.identity.get(part) != digest:
                return f"it was saved with another {part}"
        return "it is longer than this window" if saved.tokens > (self.run.window or 0) else None

    def _problem(self, saved: Saved) -> str | None:
        if obstacle := self._obstacle(saved):
            return obstacle
        if self.crashed:
            return _CRASHED
        with contextlib.suppress(OSError):
            if all(checksum(self.folder / name) == was for name, was in saved.checksums.items()):
                return None
        return _DAMAGED

    def restore(self, limit_s: float, progress: Progress) -> None:
        """After `begin_check`."""
        self.deadline, notes, kept = time.monotonic() + min(limit_s, RESTORE_S), [], dict(self.index.slots)
        for number, saved in self.index.slots.items():
            progress.update(RESTORING)
            try:
                with self.server.client(self._left_s, self.key) as client:
                    restoring = partial(self._restore, client, number, saved)
                    problem = self.checks[number].result(self._left_s) or self._await(client, number, restoring)
            except (TimeoutError, RequestFailed) as error:
                problem = self._reason(error)
            if problem in (_CRASHED, _DAMAGED):
                del kept[number]
            what = f"A conversation of {saved.tokens:,} tokens"
            notes.append(f"{what} was not restored: {problem}." if problem else f"{what} was restored.")
        if self.server.is_listening() is False:
            # The ledger still says RESTORING, so the next start will not die of the same file.
            return
        with contextlib.suppress(OSError):
            self.store.write(Index(slots=kept, elsewhere=self.index.elsewhere))
        note = " ".join(notes) or "No conversation had been saved, so it started without one."
        self.ledger.update(self.run, restored=note)
        progress.note(note)

    def _restore(self, client: Client, number: int, saved: Saved) -> str | None:
        self.ledger.update(self.run, restored=RESTORING)
        slots = self._slots(client, self._left_s, unseen=Slot(None, busy=False))
        if number >= len(slots):
            return "this launch has fewer slots"
        if slots[number].served_a_client:
            return "a client had already taken its slot"
        client.slot_action(number, "restore", saved.name)
        self.ledger.update(self.run, has_restored=True)
        return None

    @staticmethod
    def _slots(client: Client, timeout_s: float, unseen: Slot = _UNSEEN) -> tuple[Slot, ...]:
        """Each counts as `unseen` where the server has no /slots. One that sleeps has none, and is not woken."""
        properties = Properties.parse(client.get("/props", timeout_s=timeout_s))
        if properties.asleep:
            return ()
        return ask_slots(client, timeout_s) or (unseen,) * (properties.slots or 1)

    @property
    def _left_s(self) -> float:
        return max(self.deadline - time.monotonic(), 1)

    def _reason(self, error: OSError | RequestFailed) -> str:
        if isinstance(error, TimeoutError) or getattr(error, "timed_out", False):
            return "the server or the disk took too long"
        if isinstance(error, OSError):
            return f"{error.filename or self.folder}: {error.strerror}"
        if error.status == _LOADING or error.unsent:
            return "the server was not up"
        return error.message.rstrip(".")


def _outcome(new: Saved, kept: Saved | None) -> str:
    if kept is None:
        return f"A prompt of {new.tokens} tokens was too short to save."
    if kept is new:
        return f"A conversation of {new.tokens:,} tokens was saved."
    return f"The saved conversation of {kept.tokens:,} tokens was kept over a side request of {new.tokens:,}."

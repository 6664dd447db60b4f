"""What a probe asks. Speculation gains little on prose, more on code and most on copying, so all three are run."""

import random
import struct
import zlib

WARM_UP = "Name some things that a baker does before sunrise, and say why each one matters."

CODE = """Write a Python module for a small job queue on SQLite. It needs a class JobQueue with the methods \
put(payload, priority), take(worker, lease_seconds), finish(job_id) and requeue_expired(). A job whose lease \
runs out goes back into the queue, at most three times. Use type hints and transactions, and give the whole code."""

PROSE = """Write a long story about the keeper of a tide mill who finds, one winter, that the sea has begun to \
arrive eleven minutes late. Tell how the village takes the news, who profits from it, and what the keeper \
does when she learns the cause. Take your time over the people and the weather."""

_LEDGER = '''class Ledger:
    """Accounts, and the transfers between them."""

    def __init__(self):
        self.balances = {}
        self.history = []

    def open_account(self, name, deposit=0):
        if name in self.balances:
            raise ValueError(f"account {name} exists")
        self.balances[name] = deposit
        self.history.append(("open", name, deposit))

    def transfer(self, source, target, amount):
        if amount <= 0:
            raise ValueError("the amount must be positive")
        if self.balances[source] < amount:
            raise ValueError(f"account {source} has too little")
        self.balances[source] -= amount
        self.balances[target] += amount
        self.history.append(("transfer", source, target, amount))

    def close_account(self, name, heir):
        if self.balances[name]:
            self.transfer(name, heir, self.balances[name])
        del self.balances[name]
        self.history.append(("close", name, heir))

    def statement(self, name):
        return [entry for entry in self.history if name in entry[1:3]]
'''

COPY = f"```python\n{_LEDGER}```\n\nRepeat this class exactly, with its name changed to Book, and nothing else."

PROMPTS = {"code": CODE, "prose": PROSE, "copy": COPY}


def filler(word_count: int, seed: int) -> str:
    """Words in random order: they fill a window without handing n-gram speculation anything to copy."""
    words = sorted({word.strip(".,") for word in f"{WARM_UP} {CODE} {PROSE}".lower().split()})
    return " ".join(random.Random(seed).choices(words, k=word_count))


def large_png(side: int = 2048) -> bytes:
    """A gradient large enough that a projector scales it down to its own limit."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = b"".join(b"\0" + bytes((y % 256, y * 3 % 256, 128)) * side for y in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")

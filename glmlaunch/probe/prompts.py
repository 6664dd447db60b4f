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

# A file that an agent has read, and from which its next answer copies.
SOURCE = """import csv
from datetime import date, timedelta

LATE_FEE_CENTS = 35
GRACE = timedelta(days=2)


def read_loans(path):
    with open(path, newline="") as handle:
        for row in csv.DictReader(handle):
            yield row["member"], row["title"].strip(), date.fromisoformat(row["due"])


def fee(due, today):
    overdue = (today - due - GRACE).days
    return min(max(overdue, 0) * LATE_FEE_CENTS, 1200)


def reminders(loans, today):
    letters = {}
    for member, title, due in sorted(loans, key=lambda loan: loan[2]):
        if cents := fee(due, today):
            line = f"{title}, due on {due:%d %B}: {cents / 100:.2f}"
            letters.setdefault(member, []).append(line)
    return letters


def renew(shelf, title, waiting):
    if waiting.get(title):
        raise PermissionError("another reader has reserved this book")
    shelf[title] += timedelta(weeks=3)
    return shelf[title]


def busiest_month(returns):
    counts = [0] * 12
    for moment in returns:
        counts[moment.month - 1] += 1
    return counts.index(max(counts)) + 1


if __name__ == "__main__":
    import sys

    for name, lines in reminders(read_loans(sys.argv[1]), date.today()).items():
        print("Dear", name + ",", "these books are late:", *lines, sep="\\n  ")
"""

# What an agent writes that it has not seen before.
FRESH = """The failing test expects no charge on a public holiday, but the calculation counts every calendar day. I \
could pass the closures in as a set, which keeps the function pure and easy to check. Before changing anything I \
want to see who else calls it, since the nightly export may rely on the present behaviour. A search shows two \
callers, and neither stores its result. So the plan is small: add a parameter with an empty default, subtract the \
closed days that fall inside the period, and cover both edges with new cases.

    def open_days(first, last, closed=frozenset()):
        span = range(first.toordinal(), last.toordinal())
        return sum(1 for number in span if date.fromordinal(number) not in closed)

After that I will run the whole suite again, look at any warning from the linter, and update the paragraph in the \
handbook that explains how much a borrower owes."""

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

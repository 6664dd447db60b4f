"""A clock that stands still while this process does."""

import threading
import time

_TICK_S, _LONGEST_TICK_S = 0.1, 0.3


class AwakeClock:
    """Seconds in which this process was running. It leaves out a pause of the process, its cgroup or its machine."""

    def __init__(self) -> None:
        self._last = 0.0, time.monotonic()
        threading.Thread(target=self._tick, daemon=True).start()

    def __call__(self) -> float:
        counted_s, at = self._last
        return counted_s + min(time.monotonic() - at, _LONGEST_TICK_S)

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_S)
            self._last = self(), time.monotonic()

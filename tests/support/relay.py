"""A slow link on loopback. It works where the kernel has no netem."""

import contextlib
import queue
import socket
import threading
import time


class Relay:
    """An address that leads to `worker`, with `delay_ms` added to each round trip. The delay can be changed."""

    def __init__(self, worker, delay_ms=0):
        self.delay_ms, self._target = delay_ms, (worker.host, worker.port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        _in_background(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._connect, self._listener.accept()[0])

    def _connect(self, near):
        with near, socket.create_connection(self._target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            late = queue.SimpleQueue()
            threads = [_in_background(_deliver, late, near), _in_background(self._hold_back, far, late)]
            with contextlib.suppress(OSError):
                while data := near.recv(2**20):
                    far.sendall(data)
            with contextlib.suppress(OSError):
                far.shutdown(socket.SHUT_WR)
            for thread in threads:
                thread.join()

    def _hold_back(self, far, late):
        """Only answers wait, and each from its own arrival, so the link stays as wide as it was."""
        with contextlib.suppress(OSError):
            while data := far.recv(2**20):
                late.put((time.monotonic() + self.delay_ms / 1000, data))
        late.put(None)


def _deliver(late, near):
    with contextlib.suppress(OSError):
        for due, data in iter(late.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            near.sendall(data)
        near.shutdown(socket.SHUT_WR)


def _in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread

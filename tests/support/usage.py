"""The time and the peak memory of one command.

Linux starts a child's peak at its parent's, so the command runs below a small process of its own: this file.
"""

import json
import resource
import subprocess
import sys
import time


def measure(argv, env):
    """The exit code, seconds and peak MiB."""
    return json.loads(subprocess.check_output([sys.executable, "-I", __file__, *argv], env=env))


if __name__ == "__main__":
    started = time.perf_counter()
    code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    seconds = time.perf_counter() - started
    json.dump([code, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024], sys.stdout)

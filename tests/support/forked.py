"""Run the command line in a fork of a process that has imported it. Imports take longer than most commands."""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
from pathlib import Path

import glmlaunch
from glmlaunch.cli.main import main

_LIBRARIES = ("pytest", "httpcore", "psutil", "pynvml", "tomli_w", "rich.live")
# These run on import, or import libraries that read the environment then.
_LEFT_OUT = ("glmlaunch.__main__", "glmlaunch.demo.", "glmlaunch.report.")
_modules = (module.name for module in pkgutil.walk_packages(glmlaunch.__path__, "glmlaunch."))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, *_LIBRARIES, *(name for name in _modules if not name.startswith(_LEFT_OUT))])


def run(words, env, cwd):
    """The exit code, stdout and stderr."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = _context.Process(target=_become, args=(words, env, cwd, os.sched_getaffinity(0), out, err))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        return process.exitcode, out.read_text(), err.read_text()


def _become(words, env, cwd, cpus, out, err):
    for descriptor, path in enumerate((os.devnull, out, err)):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.dup2(opened, descriptor)
        os.close(opened)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    os.sched_setaffinity(0, cpus)
    sys.argv = ["glmlaunch", *words]
    main()

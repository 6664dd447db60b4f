"""Install conda-forge's CPU build of llama.cpp into a folder."""

import asyncio
import fcntl
from pathlib import Path

from glmlaunch.errors import NotNow

ANY_CPU_BUILD = "llama.cpp * cpu*"


def install_llama_cpp(prefix: Path, spec: str = ANY_CPU_BUILD) -> Path:
    """The path of llama-server in `prefix`, installed first if it is not there."""
    server, complete = prefix / "bin" / "llama-server", prefix / ".complete"
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and server.exists()):
            asyncio.run(_install(prefix, spec))
            complete.touch()
    return server


async def _install(prefix: Path, spec: str) -> None:
    import rattler

    cache = prefix.with_name("conda-cache")
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=cache / "repodata"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)
    except Exception as error:  # rattler's errors share no base class
        raise NotNow(
            f"Can't install {spec} from conda-forge: {error}",
            "Check the network, or put a llama-server on PATH.",
        ) from None

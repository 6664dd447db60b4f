"""Have a server write a slot to files."""

from pathlib import Path

from glmlaunch.engine.client import Client, RequestFailed, well_formed

# ik_llama.cpp writes the last two beside the first. Its count of bytes leaves out the tokens' file.
_SUFFIXES = ("", ".checkpoints", ".tokens.json")
_CUT_SHORT = "the server could not write the whole file, as happens on a full disk"
_SERVER_ERROR = 500


def save(client: Client, slot: int, path: Path) -> int:
    """Returns the number of tokens. `path` lies in the server's slot folder."""
    files = [path.with_name(path.name + suffix) for suffix in _SUFFIXES]
    for file in files:
        # The server would make it readable by everyone.
        file.touch(mode=0o600)
    try:
        answer = client.slot_action(slot, "save", path.name)
    except RequestFailed as error:
        raise RequestFailed(_CUT_SHORT) if error.status == _SERVER_ERROR else error from None
    with well_formed():
        state, checkpoints, _ = sizes = [file.stat().st_size for file in files]
        # Older builds answer 200 after a write has failed.
        if not state or answer["n_written"] != state + checkpoints:
            raise RequestFailed(_CUT_SHORT)
        for file, size in zip(files, sizes, strict=True):
            if not size:
                file.unlink()
        return int(answer["n_saved"])

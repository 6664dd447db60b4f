"""A setup: everything besides the rung that a measurement is bound to."""

from glmlaunch.core.flags import Flag
from glmlaunch.core.schema import Model

EXECUTABLE = "executable"


class BuildFile(Model):
    """`role` is `executable`, or a library's name up to `.so`. Only reported records go by `md5`."""

    role: str
    path: str
    size: int | None = None
    sha256: str | None = None
    md5: str | None = None


class WeightFile(Model):
    """One GGUF file. `sha256` covers all of it, and is there after `probe --deep`."""

    role: str
    path: str
    size: int
    header_sha256: str
    sampling: str
    sample_sha256: str
    sha256: str | None = None


class Gpu(Model):
    """`device` is llama.cpp's name for it, such as CUDA0. `uuid` is there when NVML knows the card."""

    device: str
    name: str | None = None
    total_mib: int
    uuid: str | None = None
    pci: str | None = None

    @property
    def backend(self) -> str:
        return self.device.rstrip("0123456789")


class Setup(Model):
    """Flags and variables are kept as passed, secrets masked; what binds is decided when two are compared.

    `scripts` has the SHA-256 of each script in the wrapper.
    """

    version: str = ""
    architecture: str = ""
    wrapper: tuple[str, ...] = ()
    scripts: dict[str, str] = {}
    flags: tuple[tuple[str, ...], ...] = ()
    env: dict[str, str] = {}
    system: dict[str, str] = {}
    build: tuple[BuildFile, ...] = ()
    weights: tuple[WeightFile, ...] = ()
    gpus: tuple[Gpu, ...] = ()

    @property
    def passed_flags(self) -> list[Flag]:
        return [Flag(words[0], words[1:]) for words in self.flags if words]

"""A setup: everything besides the rung that a measurement is bound to."""

from collections.abc import Callable, Collection

from pydantic import Field

from glmlaunch.core import secrets
from glmlaunch.core.flags import Flag, FlagTable
from glmlaunch.core.schema import Model

EXECUTABLE = "executable"


class BuildFile(Model):
    """One file of a build. `role` is `executable`, or a library's name up to `.so`.

    Only reported records go by `md5`.
    """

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
    """One GPU. `device` is llama.cpp's name for it, such as CUDA0. `uuid` is there when NVML knows the card.

    An `integrated` one has no memory of its own, and shares the machine's RAM. `worker` is the address of the RPC
    worker that offers it, as its device number `worker_device`, in version `protocol`.
    """

    device: str
    name: str | None = None
    total_mib: int
    uuid: str | None = None
    pci: str | None = None
    integrated: bool = False
    worker: str | None = None
    worker_device: int | None = None
    protocol: str | None = None

    @property
    def backend(self) -> str:
        return self.device.rstrip("0123456789")

    @property
    def place(self) -> str:
        """For a message: a worker's device with its address."""
        return f"{self.device} ({self.worker})" if self.worker else self.device


class Setup(Model):
    """The build, weights, GPUs, flags and variables of a launch. What needs a new probe is decided in comparing two.

    `scripts` and `programs` have the SHA-256 of each file that the wrapper runs. `machine` is a digest that tells two
    machines of one make apart. `clear` has the value of each digest, and is never stored.
    """

    version: str = ""
    architecture: str = ""
    wrapper: tuple[str, ...] = ()
    scripts: dict[str, str] = {}
    programs: dict[str, str] | None = None
    flags: tuple[tuple[str, ...], ...] = ()
    env: dict[str, str] = {}
    system: dict[str, str] = {}
    machine: str | None = None
    build: tuple[BuildFile, ...] = ()
    weights: tuple[WeightFile, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    check_output: bool = True
    clear: dict[str, str] = Field(default={}, exclude=True, repr=False)

    @property
    def passed_flags(self) -> list[Flag]:
        return [Flag(words[0], words[1:]) for words in self.flags if words]

    @property
    def own_weights(self) -> list[WeightFile]:
        """Without the helpers, which don't change what the model predicts from a text."""
        return [file for file in self.weights if file.role not in ("draft model", "projector")]

    def sealed(self, salt: str, table: FlagTable, private_words: Collection[str] = ()) -> "Setup":
        """With a mask for each known secret, and a digest for every other value that may not be shown."""
        clear = {}

        def seal(value: str) -> str:
            clear[sealed := secrets.digest(value, salt)] = value
            return sealed

        return self._with_hidden(seal, table, private_words).model_copy(update={"clear": clear})

    def salted_like(self, other: "Setup", table: FlagTable) -> "Setup":
        """With `other`'s digest for each value that both have, so that records from any home compare."""

        def translate(stored: str) -> str:
            alike = (
                new for new, value in other.clear.items() if stored == value or secrets.is_digest_of(stored, value)
            )
            return next(alike, stored)

        private_words = [other.clear[word] for word in other.wrapper if word in other.clear]
        return self._with_hidden(translate, table, private_words) if other.clear else self

    def _with_hidden(self, change: Callable[[str], str], table: FlagTable, private_words: Collection[str]) -> "Setup":
        """`change` is given each value that may not be shown, and each digest of one."""

        def variable(name: str, value: str) -> str:
            if secrets.is_secret(name):
                return secrets.MASK
            return value if secrets.is_shown(name, value) else change(value)

        def wrapper_word(word: str) -> str:
            name, equals, value = word.partition("=")
            if equals and name.isidentifier():
                return f"{name}={variable(name, value)}"
            return change(word) if secrets.holds_credentials(word) or word in private_words else word

        def flag_words(flag: Flag) -> tuple[str, ...]:
            return flag.words if secrets.is_flag_shown(flag, table) else (flag.name, change(" ".join(flag.values)))

        hidden = {
            "env": {name: variable(name, value) for name, value in self.env.items()},
            "wrapper": tuple(map(wrapper_word, secrets.without_known_secrets(self.wrapper))),
            "flags": tuple(map(flag_words, self.passed_flags)),
        }
        return self.model_copy(update=hidden)

"""llama-server's own rules for its flags and variables: what it ends up with."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence

from glmlaunch.core.flags import Flag, FlagSpec, spelled, switch_value
from glmlaunch.engine.engines import IK, engine_of, engine_with_command
from glmlaunch.engine.llamacpp.flags import SECRET_FLAGS
from glmlaunch.errors import BadInput, did_you_mean
from glmlaunch.importer.read.context import Context
from glmlaunch.importer.read.invocation import Invocation

_FLAG = re.compile(r"--?[A-Za-z][\w.-]{0,63}", re.ASCII)
_ACCUMULATING = (
    "--override-tensor", "--override-tensor-draft", "--override-kv", "--lora", "--lora-scaled", "--control-vector",
    "--control-vector-scaled", "--shard", "--alias", "--tags", "--logit-bias", "--dry-sequence-breaker",
    "--reverse-prompt", "--api-key", "--api-key-file", "--spec-type", "--n-cpu-moe", "--n-cpu-moe-draft", "-ncffn",
    "--chat-template-kwargs", "--rpc",
)  # fmt: skip
_LAST_WINS_IN_IK = ("--n-cpu-moe", "--alias")
_INTEGERS = (
    "--ctx-size", "--n-cpu-moe", "--spec-draft-n-max", "--port", "--batch-size", "--ubatch-size", "--parallel",
    "--threads", "--threads-batch", "--n-gpu-layers", "--cache-ram", "--n-predict", "--main-gpu", "--cache-reuse",
    "--draft-max",
)  # fmt: skip
_OLD_DRAFT_LENGTH = ("--draft", "--draft-n", "--draft-max")
_OLD_WITH_VALUE = (*_OLD_DRAFT_LENGTH, "--draft-min", "--draft-n-min")


class Arguments:
    """The flags in effect, in order, under their long names. Variables come first, as they do in the server."""

    def __init__(self, invocation: Invocation, context: Context) -> None:
        (program, *words), env, place = invocation.words, invocation.env, invocation.place
        self._place = place
        self._context = context
        program = invocation.container.image if invocation.container else program
        spoken = IK if program in context.fork_programs else engine_with_command(program, words)
        if spoken is IK and not context.table:
            context.fork_programs.add(program)
        self.engine = engine_of(context.table) if context.table else spoken
        self._known = self.engine.known_flags()
        if spoken is IK and self.engine is not IK:
            context.warn(place, f"This launch is for {IK.name}, and the build is {self.engine.name}.")
        elif spoken is IK and not context.table:
            context.warn(place, f"This launch is for {IK.name}, so it is read by that engine's rules.")
        self._accumulating = set(map(self.canonical, _ACCUMULATING))
        if self.engine is IK:
            self._accumulating -= set(map(self.canonical, _LAST_WINS_IN_IK))
        self.flags: list[Flag] = []
        self.used_variables: set[str] = set()
        layers = [list(self._from_variables(env)), list(self._from_words(words))]
        # The fork reads its variables last.
        for layer in reversed(layers) if self.engine is IK else layers:
            for flag in layer:
                self._add(flag)
        integers = set(map(self.canonical, _INTEGERS))
        self.flags = [self._as_integer(flag) if flag.name in integers else flag for flag in self.flags]
        self._join_template_settings()

    def spec(self, name: str) -> FlagSpec | None:
        return (self._context.table.get(name) if self._context.table else None) or self._known.get(name)

    def canonical(self, name: str) -> str:
        spec = self.spec(name)
        return spec.name if spec else spelled(name)

    def values(self, name: str) -> list[str]:
        """A bare flag gives its name."""
        name = self.canonical(name)
        return [flag.words[-1] for flag in self.flags if flag.name == name]

    def take(self, name: str) -> list[str]:
        """Remove a flag and give its values."""
        name, taken = self.canonical(name), self.values(name)
        self.flags = [flag for flag in self.flags if flag.name != name]
        return taken

    def take_last(self, name: str) -> str | None:
        return self._context.unknowns.require(values[-1]) if (values := self.take(name)) else None

    def position(self, name: str) -> int | None:
        name = self.canonical(name)
        return next((at for at, flag in enumerate(self.flags) if flag.name == name), None)

    def _add(self, flag: Flag) -> None:
        self._context.spend(self._place, 4 * len(self.flags))
        if flag.name not in self._accumulating:
            spec = self.spec(flag.name)
            replaced = (flag.name, spec.opposite if spec else "")
            self.flags = [kept for kept in self.flags if kept.name not in replaced]
        self.flags.append(flag)

    def _from_variables(self, env: Mapping[str, str]) -> Iterator[Flag]:
        # Both tables, so that a variable whose flag the build has dropped is named too.
        for spec in (*(self._context.table or ()), *self._known):
            if spec.env in env and spec.env not in self.used_variables and spec.name not in SECRET_FLAGS:
                self.used_variables.add(spec.env)
                if flag := self._from_variable(spec, env):
                    self._check_build_has(flag.name)
                    yield flag

    def _from_variable(self, spec: FlagSpec, env: Mapping[str, str]) -> Flag | None:
        if spec.value_count:
            return Flag(spec.name, (env[spec.env],))
        if spec.opposite and spec.env.startswith("LLAMA_ARG_NO_"):
            return Flag(spec.name)
        if spec.opposite and spec.env.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") in env:
            return None
        value = self._context.unknowns.require(env[spec.env])
        if switch_value(value, strictly=True):
            return Flag(spec.name)
        if spec.opposite and switch_value(value, strictly=True) is None:
            raise BadInput(f"{self._place}: {spec.env} is neither on nor off.", "Set it to 1 or 0.")
        return Flag(spec.opposite) if spec.opposite else None

    def _from_words(self, words: Sequence[str]) -> Iterator[Flag]:
        rest = list(reversed(words))
        previous = "the program"
        while rest:
            word = rest.pop()
            if (unknown := self._context.unknowns.first(word)) and not self._context.unknowns.without_unset(word):
                self._context.warn(
                    unknown.place,
                    f"{unknown.name} is not set and adds no flags. Give any with --set {unknown.name}=FLAGS.",
                )
                continue
            name, equals, attached = word.partition("=")
            if not _FLAG.fullmatch(self._context.unknowns.require(name)):
                # The word may be half of a key, so it is not shown.
                raise BadInput(
                    f"{self._place}: the word after {previous} is not a flag, so llama-server would reject it.",
                    "Check the quotes there: a value with spaces needs them.",
                )
            if equals:
                self._context.warn(self._place, f"llama-server rejects {name}=VALUE; it is read as {name} VALUE.")
                rest.append(attached)
            self._check_build_has(name)
            values = self._values(name, rest)
            is_old_length = spelled(name) in _OLD_DRAFT_LENGTH and self.engine is not IK
            yield Flag(self.canonical("--spec-draft-n-max" if is_old_length else name), values)
            previous = f"{name} and its value" if values else name

    def _values(self, name: str, rest: list[str]) -> tuple[str, ...]:
        spec = self.spec(name)
        flag_follows = not rest or bool(_FLAG.fullmatch(rest[-1].partition("=")[0]))
        if spec and spec.name == "--flash-attn" and flag_follows:
            self._context.warn(self._place, f"{name} now needs a value; it is read as {name} on.")
            return ("on",)
        count = spec.value_count if spec else int(spelled(name) in _OLD_WITH_VALUE or not flag_follows)
        if len(rest) < count or (count and flag_follows and self.spec(rest[-1])):
            raise BadInput(f"{self._place}: {name} has no value.", "Add one, or supply its variable with --set.")
        return tuple(rest.pop() for _ in range(count))

    def _check_build_has(self, name: str) -> None:
        table = self._context.table
        if table and table.get(name):
            return
        build = "This build has" if table else "Current builds have"
        if replacement := self._known.dialect.replacements.get(spelled(name)):
            self._context.warn(self._place, f"{build} dropped {name}. Use {replacement}.")
        elif table or not self._known.get(name):
            names = (known for spec in table or self._known for known in spec.names)
            self._context.spend(self._place, 10_000)
            self._context.warn(self._place, f"{build} no flag {name}. {did_you_mean(name, names)}".strip())

    def _as_integer(self, flag: Flag) -> Flag:
        value = self._context.unknowns.require(flag.values[0])
        if flag.name == self.canonical("--n-gpu-layers") and value in ("all", "auto"):
            return flag
        number = re.match(r"\s*([-+]?[0-9]{1,10})(?![0-9])", value)
        if not number or abs(int(number[1])) >= 2**31:
            raise BadInput(
                f"{self._place}: the value of {flag.name} is not a number that llama-server takes.",
                "Give it a whole number.",
            )
        if value[number.end() :].strip():
            self._context.warn(
                self._place, f"llama-server reads {flag.name} {value[:20]} as {int(number[1])}, so that value is used."
            )
        return Flag(flag.name, (str(int(number[1])),))

    def _join_template_settings(self) -> None:
        """Repeats of this flag add keys to one object."""
        given = [flag for flag in self.flags if flag.name == "--chat-template-kwargs"]
        if len(given) < 2:
            return
        try:
            joined = {key: value for flag in given for key, value in json.loads(flag.values[0]).items()}
        except (ValueError, AttributeError):
            return
        self.take("--chat-template-kwargs")
        self.flags.append(Flag("--chat-template-kwargs", (json.dumps(joined, ensure_ascii=False),)))

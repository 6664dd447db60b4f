"""A profile that is exported and imported again gives the same commands, and the gate still admits them."""

import itertools
import shutil

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from glmlaunch.core.measurement import Measurement
from glmlaunch.core.profile import escape
from glmlaunch.core.target import parse_target
from glmlaunch.export import router_preset, shell_script
from glmlaunch.home import Home
from glmlaunch.home.template import Draft
from glmlaunch.importer import Choices, propose, write_profiles
from glmlaunch.importer.read import read_text
from glmlaunch.launch.admission import admit
from glmlaunch.launch.launcher import Launcher

FEW = settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
ANY_TEXT = st.text("ab -=,'\"\\$`{}()*;#&|<>~!\n\t\u00e9\u201c\u2013", min_size=1, max_size=12).map(escape)
PRESET_TEXT = st.text("ab -=,'\"\\$`{}()*&|<>~!\u00e9", max_size=10).map(lambda text: escape(f"a{text}b"))
RUNGS = st.builds(
    "{}/{}/{}+{}".format,
    st.sampled_from([256, 4096, 5000]),
    st.sampled_from([0, 1, "all"]),
    st.sampled_from(["f16", "q5_1", "q8_0:q4_0"]),
    st.sampled_from(["none", "mtp", "mtp3", "mtp5+ngram-mod", "ngram-simple"]),
)
ENV = st.fixed_dictionaries({}, optional={"GGML_OP_OFFLOAD_MIN_BATCH": st.just("64"), "OMP_NUM_THREADS": st.just("1")})


def args(text, overrides):
    return st.fixed_dictionaries(
        {},
        optional={
            "-ub": st.sampled_from([64, 512]),
            "--parallel": st.integers(1, 3),
            "--kv-unified": st.just(True),
            "--no-warmup": st.booleans(),
            "--seed": st.just(-1),
            "--spec-draft-p-min": st.just("0.5"),
            "--reasoning-budget-message": text,
            "-ot": st.lists(st.sampled_from([r"blk\.(1|2)\.ffn_.*=CPU", "exps=CPU"]), min_size=1, max_size=overrides),
        },
    )


def ladders(text, overrides):
    rungs = st.lists(st.tuples(RUNGS, args(text, overrides)), min_size=1, max_size=3)
    return st.tuples(args(text, overrides), rungs.map(lambda found: {f"r{at}": one for at, one in enumerate(found)}))


@pytest.fixture
def admitted(box, probed_once, new_server, tiny_glm):
    """Writes a profile in a new home, with a copy of a real pass for each of its rungs."""
    path = probed_once.records()[0]
    real, numbers = Measurement.from_toml(path.read_bytes(), path), itertools.count()

    def write(**fields):
        home = Home(box.path / str(next(numbers)), box.env | {"LLAMA_API_KEY": "a-key-from-outside"})
        home.create_profile("p", Draft(str(new_server), str(tiny_glm), port=box.port, **fields).to_toml())
        launcher = Launcher(home, "p")
        for name in launcher.profile.rungs:
            target = parse_target(launcher.profile, name)
            changes = {"rung": str(target.rung), "setup": launcher.prepare(target).setup}
            launcher.records.add(real.model_copy(update=changes), "")
        return launcher

    return write


def import_again(launcher, text, choices):
    home = launcher.home
    plan = propose(home, lambda table: read_text(text, settings={}, environ=home.environ, table=table), choices)
    for path in write_profiles(home, plan):
        shutil.copytree(launcher.records.folder, home.records(path.stem).folder)
    return [Launcher(home, proposal.name) for proposal in plan.proposals]


def meaning(launcher, rung=None, without=()):
    """Spelling does not count, nor order, except among the repeats of one flag."""
    command = admit(launcher, rung, strict=False).command.without(without)
    flags = sorted(((command.table.canonical(f.name), f.values) for f in command.flags), key=lambda flag: flag[0])
    return command.wrapper, command.binary, flags, command.env


@pytest.mark.slow
@FEW
@given(ladders(ANY_TEXT, 2), ENV, st.sampled_from([(), ("nice", "-n", "1")]), st.booleans(), st.integers(0, 2))
def test_shell_script(admitted, ladder, env, wrapper, has_key, default):
    shared, rungs = ladder
    shared = shared | ({"--api-key": "${LLAMA_API_KEY}"} if has_key else {})
    launcher = admitted(args=shared, rungs=rungs, env=env, wrapper=wrapper, default=f"r{default % len(rungs)}")
    (again,) = import_again(launcher, shell_script(launcher).text, Choices(name="again"))
    assert meaning(again) == meaning(launcher)
    # The key in the environment applies, whether or not the profile names it.
    assert "--api-key" in again.profile.args
    assert again.profile.rungs.keys() <= rungs.keys()
    commands = [meaning(again, name) for name in again.profile.rungs]
    assert commands == [meaning(launcher, name) for name in again.profile.rungs]
    assert all(meaning(launcher, name) in commands for name in rungs)


def test_names_that_share_a_rung_all_come_back(admitted):
    rungs = {"small": ("256/0/f16+none", {"-ub": 64}), "large": ("256/0/f16+none", {"-ub": 512})}
    launcher = admitted(rungs=rungs, default="small")
    (again,) = import_again(launcher, shell_script(launcher).text, Choices(name="again"))
    assert [meaning(again, name) for name in rungs] == [meaning(launcher, name) for name in rungs]


@pytest.mark.slow
def test_long_ladder_without_a_default(admitted):
    launcher = admitted(rungs={f"r{at}": (f"{256 * at}/0/f16+none", {}) for at in range(1, 31)})
    (again,) = import_again(launcher, shell_script(launcher).text, Choices(name="again"))
    assert (again.profile.default, again.profile.rungs.keys()) == (None, launcher.profile.rungs.keys())
    assert meaning(again, "r30") == meaning(launcher, "r30")


@FEW
@given(ladders(PRESET_TEXT, 1))
def test_router_preset(admitted, ladder):
    launcher = admitted(args=ladder[0], rungs=ladder[1])
    export = router_preset(launcher)
    again = import_again(launcher, export.text, Choices(binary=launcher.binary))
    assert [one.profile.name for one in again] == [entry.model_id for entry in export.entries]
    commands = [meaning(one, without=["--port"]) for one in again]
    assert commands == [meaning(launcher, entry.target, ["--port"]) for entry in export.entries]
    assert all(meaning(launcher, name, ["--port"]) in commands for name in ladder[1])

"""glmlaunch deletes only what it made, and pruning changes no admission."""

import contextlib
import random
import shutil
from datetime import UTC, datetime

import pytest

from glmlaunch.core.measurement import Failure, Measurement
from glmlaunch.core.rung import Rung
from glmlaunch.core.target import Target
from glmlaunch.errors import GlmlaunchError
from glmlaunch.home import Home
from glmlaunch.host import machine
from glmlaunch.launch.admission import admit
from glmlaunch.launch.copies import copy_profile
from glmlaunch.launch.launcher import Launcher
from glmlaunch.service.choice.switch import select
from glmlaunch.service.upkeep import housekeeping, pruning
from tests.service.conftest import LARGE, SMALL

SHELLS = ({}, {"UBATCH": "32"})
OPERATORS_FILES = (
    "builds/mine/bin/llama-server",
    "builds/0123456789abcdef/bin/llama-server",
    "builds/.hidden/notes",
    "measurements/.git/HEAD",
    "measurements/notes/todo/plan.toml",
    "measurements/p/README",
    "measurements/q/256-0-f16+none/20200101T000000Z-probe-aaaaaa.txt",
    "selected/notes.toml",
    "selected/.mine.tmp",
)


class World:
    """Machines that share a home. Each has its own file at the model's path."""

    def __init__(self, box, server, models, chance, monkeypatch):
        self.box, self.server, self.models, self.chance = box, server, models, chance
        self.machines = dict.fromkeys("AB"[: chance.randint(1, 2)], models[0])
        self.has_variable, self.files = chance.random() < 0.5, set()
        monkeypatch.setattr(machine, "identity", lambda: self.here)
        self.edit_profile()
        for name in self.machines:
            self.probe(self.on(name, {}))

    def on(self, name, shell):
        self.here, link = name, self.box.path / "model.gguf"
        link.unlink(missing_ok=True)
        link.symlink_to(self.machines[name])
        return Home(environ=self.box.env | shell)

    def step(self):
        home = self.on(self.chance.choice(list(self.machines)), self.chance.choice(SHELLS))
        steps = [self.probe] * 6 + [self.edit_profile, self.change_model, self.use, self.leave_a_file, self.copy]
        with contextlib.suppress(GlmlaunchError):
            self.chance.choice(steps)(home)

    def edit_profile(self, _home=None):
        args = f"--batch-size = {self.chance.choice([64, 128])}\n" + '-ub = "${UBATCH:-16}"' * self.has_variable
        self.box.profile(self.server, self.box.path / "model.gguf", args=args)

    def change_model(self, _home):
        self.machines[self.here] = self.chance.choice(self.models)

    def probe(self, home):
        launcher, rung = Launcher(home, "p"), self.chance.choice([SMALL, LARGE])
        outcome = self.chance.choice(["pass"] * 4 + ["fail", "interrupted"])
        record = Measurement(
            kind="probe",
            rung=rung,
            time=datetime.now(UTC),
            outcome=outcome,
            failure=None if outcome == "pass" else Failure(cause="crash", message="It died."),
            setup=launcher.prepare(Target(Rung.parse(rung))).setup,
        )
        launcher.records.add(record, "its log")

    def use(self, home):
        select(home, "p", self.chance.choice([SMALL, LARGE]))

    def leave_a_file(self, home):
        path = home.path / self.chance.choice(OPERATORS_FILES)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
        self.files.add(path)

    def copy(self, home):
        """A copy that is removed again, by the command or by hand."""
        path = copy_profile(home, "p", "q")
        housekeeping.remove_profile(home, "q") if self.chance.random() < 0.5 else path.unlink()

    def admissions(self):
        found = {}
        for name in self.machines:
            for number, shell in enumerate(SHELLS):
                launcher = Launcher(self.on(name, shell), "p")
                for rung in (None, SMALL, LARGE):
                    with contextlib.suppress(GlmlaunchError):
                        found[name, number, rung] = admit(launcher, rung, strict=False).measurement.id
        return found


@pytest.mark.slow
def test_pruning_changes_no_admission_and_takes_no_file_of_the_operators(
    box, old_server, tiny_qwen, tiny_glm, monkeypatch
):
    pruned = 0
    for seed in range(12):
        shutil.rmtree(box.home, ignore_errors=True)
        world = World(box, old_server, [tiny_qwen, tiny_glm], random.Random(seed), monkeypatch)
        for _ in range(2):
            for _ in range(12):
                world.step()
            before = world.admissions()
            home = world.on(world.chance.choice(list(world.machines)), world.chance.choice(SHELLS))
            pruning.prune(home, going := pruning.plan(home))
            pruned += sum(each.reason == "outdated" for each in going.records)
            assert world.admissions() == before, seed
            assert all(path.read_text() == "mine" for path in world.files), seed
    assert pruned >= 5


def test_only_prune_and_remove_take_a_copy_and_neither_takes_one_that_was_added_to(measured):
    box = measured
    box.run("use", SMALL)
    copy = box.home / "builds" / box.run("pin", "--json").json["build"]
    box.run("pin", "--off")
    box.run("use", LARGE)
    box.run("use", SMALL)
    (note := copy / "bin/notes.txt").write_text("mine")
    assert "Nothing to prune" in box.run("profile", "prune", "--yes").out
    note.unlink()
    other = box.profile(copy / "bin/llama-server", "/m", name="other")
    assert "Nothing to prune" in box.run("profile", "prune", "--yes").out
    other.unlink()
    assert box.run("profile", "prune", "--yes", "--json").json["builds"] == [str(copy)]
    assert not copy.exists()


@pytest.mark.parametrize("name", ["selected/.p.toml.0a1b2c3d.tmp", "builds/.0123456789abcdef.0a1b2c3d/bin/libllama.so"])
def test_prune_clears_what_a_kill_left(small, name):
    (path := small.home / name).parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    half = shutil.copytree(small.home / "measurements/p", small.home / "measurements/.removed-0a1b2c3d")
    small.run("profile", "prune", "--yes")
    assert not (path.exists() or half.exists())
    assert len(small.records()) == 2


def test_going_back_past_the_first_pin_says_that_it_is_off(measured):
    measured.run("use", SMALL)
    measured.run("pin")
    assert "the pin is now off" in measured.run("use", "--previous").err


def test_a_copy_stays_that_a_variable_of_the_service_may_name(box, new_server, tiny_glm):
    box.profile(new_server, tiny_glm)
    box.probe(SMALL)
    box.run("pin")
    (copy,) = box.home.glob("builds/*/bin/llama-server")
    box.profile(f"${{BIN:-{new_server}}}", tiny_glm, name="s")
    box.probe("s", SMALL, env={"BIN": str(copy)})
    box.run("profile", "remove", "p", "--yes")
    box.run("serve", "s", "--dry-run", env={"BIN": str(copy)})

"""What users do to a run and its copies, and what must hold afterwards.

The checks read the folders with json and hashlib. None asks jaxtrain what a folder holds.
"""

import hashlib
import json
import logging
import os
import random
import re
import shutil
import signal
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import jaxtrain
from tests.run.runs import blobs, on_devices

DISK, BUCKET, DRIVE, MACHINES = "disk", "bucket", "drive/MyDrive", "machines"
HELD_OUT = "held_out.npz"
DONE, REFUSED, EITHER = {"done"}, {"refused"}, {"done", "refused"}
ANYTHING = {*EITHER, "failed", "stopped"}
_USUAL = (
    r", (seed=0|data='a.npz'|restart=False|at=None|meanwhile=\(\))|\b(output|source|target|place)="
)


class Train(NamedTuple):
    output: str
    mirror: str | None
    epochs: int
    """Each is one step, which is scored and saved."""
    seed: int = 0
    data: str = "a.npz"
    restart: bool = False
    at: int | None = None
    meanwhile: tuple = ()
    """What happens once this command has planned and scored `at` steps, while it is live."""


class Stop(NamedTuple):
    """Only in `meanwhile`."""


class Copy(NamedTuple):
    source: str
    target: str


class CopyOver(NamedTuple):
    """Without deleting the target first, so that its other files stay."""

    source: str
    target: str


class CopyPart(NamedTuple):
    """In place of the target's own."""

    source: str
    target: str
    part: str


class Rename(NamedTuple):
    source: str
    target: str


class Delete(NamedTuple):
    place: str


class Machine(NamedTuple):
    """Moves to this one. Each stages its runs on Drive by itself, and starts with none."""

    number: int


def random_story(seed, length=11):
    """It keeps to a few places, and mostly repeats a command, since that is where copies meet."""
    draw = random.Random(seed)
    home = [f"{DISK}/run", f"{DRIVE}/run"][seed % 2]
    mirror = [f"{BUCKET}/run", None, f"{DRIVE}/run", f"{BUCKET}/run"][seed % 4]
    other, backup = home.replace("/run", "/other"), f"{DISK}/backup"
    commands, there = [Train(home, mirror, 2)], set()

    def command(kinds):
        last, longest = draw.choice([commands[-1], *commands]), max(c.epochs for c in commands)
        changes = {
            "again": {},
            "grow": {"epochs": longest + draw.choice([1, 2])},
            "shorter": {"epochs": max(1, last.epochs - 1)},
            "settings": {"seed": 1 - last.seed},
            "data": {"data": "b.npz" if last.data == "a.npz" else "a.npz"},
            "restart": {"restart": True, "seed": draw.choice([0, 1]), "epochs": 2},
        }
        places = {"output": draw.choice([home, home, other])}
        places["mirror"] = draw.choice([mirror, mirror, mirror, None])
        if mirror and draw.random() < 0.1:
            places = {"output": mirror, "mirror": None}
        new = last._replace(**places, **changes[draw.choice(kinds.split())])
        commands.append(new._replace(restart=False))
        there.update(filter(None, places.values()))
        return new

    def mix(source, target):
        parts = [CopyPart(source, target, part) for part in ("model", "checkpoints")]
        return draw.choice([CopyOver(source, target), *parts])

    def by_hand():
        """Mostly to what is there: a command is taken to have made its places."""
        source, place = draw.choice(sorted(there) or [home]), draw.choice([home, mirror or home])
        target = draw.choice([each for each in (place, home, other, backup) if each != source])
        event = draw.choice(
            [
                *[Copy(source, target)] * 2,
                draw.choice([Copy, Copy, CopyOver])(backup, place),
                draw.choice([Rename(source, target), Rename(source, target), mix(source, target)]),
                Delete(draw.choice([place, place, f"{place}/checkpoints"])),
                Machine(draw.randrange(3)) if seed % 2 else Delete(home),
            ]
        )
        there.difference_update(event[:1] if isinstance(event, Rename | Delete) else ())
        there.update(event[1:2])
        return event

    def disturbed():
        first = command("grow grow restart")
        events = [by_hand() for _ in range(draw.choice([0, 1, 1, 2]))]
        if not events or draw.random() < 0.7:
            events += [Machine(3)] * (seed % 2 and draw.random() < 0.5)
            events.append(command("again grow grow settings restart"))
        at = draw.choice([0, 1, 1, 2])
        events += [Stop()] * (at and draw.random() < 0.25)
        return first._replace(at=at, meanwhile=tuple(events))

    def grown_apart():
        """Chance alone seldom has two copies train differently, and then meet."""
        ours, theirs = draw.sample([3, 4, 5], 2)
        commands.extend([Train(home, mirror, ours), Train(other, None, theirs)])
        meeting, then = Copy(other, draw.choice([home, mirror or home])), Train(home, mirror, 6)
        return [Copy(home, other), *commands[-2:], meeting, then]

    def mixed_up():
        """Nor does it often bring two runs into one folder. A restart must be the way out."""
        ours, theirs = Train(home, mirror, 3), Train(other, None, draw.choice([1, 3, 4]), seed=1)
        mixing = mix(other, draw.choice([home, mirror or home]))
        fresh = ours._replace(restart=True)
        first = draw.choice([[fresh, mixing], [fresh._replace(at=2, meanwhile=(mixing,))]])
        then = draw.choice([ours, ours._replace(epochs=5), theirs._replace(output=home)])
        return [theirs._replace(restart=True), *first, then, fresh._replace(epochs=1)]

    story = [commands[0], Copy(home, backup)] if draw.random() < 0.8 else [disturbed()]
    there.update([home, backup])
    story += grown_apart() if seed % 3 == 0 else []
    while len(story) < length:
        story += [by_hand() for _ in range(draw.choice([0, 1, 1, 2]))]
        plain = "again again grow grow grow shorter settings data restart"
        story.append(disturbed() if draw.random() < 0.35 else command(plain))
    return story + (mixed_up() if seed % 3 else [])


class Version(NamedTuple):
    """A trained model, and how it came to be."""

    run: str
    seed: int
    data: str
    planned: int
    steps: tuple
    """The loss and rate of each, so that copies which have grown apart differ."""
    model_step: int
    weights: str

    def lives_on_in(self, other):
        """As it is, or trained further."""
        is_earlier = self.run == other.run and self.steps == other.steps[: len(self.steps)]
        return is_earlier and (self.weights == other.weights or self.model_step < other.model_step)

    def __repr__(self):
        return f"<run {self.run[:6]}, step {len(self.steps)}, weights {self.weights[:6]}>"


def version_in(folder):
    folder = Path(folder)
    with suppress(FileNotFoundError):
        record, card = (
            json.loads((folder / name).read_text()) for name in ("run.json", "model/jaxtrain.json")
        )
        saved = [int(path.parent.name) for path in folder.glob("checkpoints/*[0-9]/manifest.json")]
        last = max([*saved, card["step"]])
        lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        trained = [line for line in lines if line["split"] == "train" and line["step"] <= last]
        config = record["config"]
        return Version(
            *(record["id"], config["seed"], config["data"]["train"], record["total_steps"]),
            steps=tuple((line["loss"], line["learning_rate"]) for line in trained),
            model_step=card["step"],
            weights=digest(folder / "model/model.safetensors"),
        )
    return None


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def paths(pattern):
    """In every place that holds runs."""
    tops = [*map(Path, (DISK, BUCKET, DRIVE)), *Path(MACHINES).glob("*/staged/*/")]
    return [path for top in tops for path in top.rglob(pattern)]


def versions():
    found = {str(path.parent): version_in(path.parent) for path in paths("model")}
    return {place: version for place, version in found.items() if version}


def mixed_folders():
    """Those that have the weights of several runs, with the run and the digest of each part."""
    found = {}
    for file in paths("checkpoints/*[0-9]/manifest.json"):
        run = json.loads(file.with_name("run.json").read_text())["id"]
        found.setdefault(str(file.parents[2]), set()).add((run, digest(file)))
    for file in paths("model/model.safetensors"):
        run = json.loads(file.with_name("checksums.json").read_text())["content"][".run_id"]
        found.setdefault(str(file.parents[1]), set()).add((run, digest(file)))
    return {place: parts for place, parts in found.items() if len(dict(parts)) > 1}


def every_byte():
    return {str(path): path.is_file() and digest(path) for path in paths("*")}


def assert_nothing_lost(before, mixtures):
    """A model must stay on its own side: one that only a machine's disk holds is soon gone."""
    after = versions()
    for place, version in before.items():
        side = "" if place.startswith(MACHINES) else place.partition("/")[0]
        heirs = [each for other, each in after.items() if other.startswith(side)]
        if version not in mixtures and not any(map(version.lives_on_in, heirs)):
            raise AssertionError(f"{place} lost {version}. These are left: {after}")


def wait_for_other_threads():
    """Until a live run's saves and copies have ended, so that a seed always plays the same way."""
    quiet, own = 0, str(threading.get_native_id())
    while quiet < 3:
        time.sleep(0.005)
        quiet += 1
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(OSError):
                state = (thread / "stat").read_text().rpartition(")")[2].split()[0]
                quiet *= thread.name == own or state == "S"


@contextmanager
def once_planned(act):
    """A command says its plan when it has looked at its folders and compiled, and takes no step."""

    def hear(record):
        if record.getMessage().startswith("Plan: "):
            act()
        return True

    logger = logging.getLogger("jaxtrain.training.trainer")
    logger.addFilter(hear)
    try:
        yield
    finally:
        logger.removeFilter(hear)


class World:
    """The working folder, with a local disk, a bucket for mirrors, a Drive and some machines."""

    def __init__(self, monkeypatch):
        for folder in (DISK, BUCKET, DRIVE):
            Path(folder).mkdir(parents=True)
        for seed, name in enumerate(["a.npz", "b.npz", HELD_OUT]):
            x, y = blobs(8, seed=seed)
            np.savez(name, x=x, y=y)
        self._setenv, self._cache = monkeypatch.setenv, Path(os.environ["JAXTRAIN_CACHE"])
        self._setenv("JAXTRAIN_DRIVE", str(Path(DRIVE).parent.absolute()))
        self._use_machine(0)
        self._live, self._has_failed, self._is_mixed = 0, False, False
        self._mixtures = set()
        """One run's records beside another's model, which only a user's copy has made."""
        self._scores = {}
        """The seed and data of the command that reported each validation loss."""
        self._handles = []
        """Each `Run` that `train` has returned, as a notebook keeps them."""
        self.log = []

    def play(self, story):
        for event in story:
            self.log.append("    " * self._live + re.sub(_USUAL, "", repr(event)))
            match event:
                case Train():
                    self._train(event)
                case Copy(source, target) | Rename(source, target) if Path(source).exists():
                    shutil.rmtree(target, ignore_errors=True)
                    (shutil.copytree if isinstance(event, Copy) else os.rename)(source, target)
                case CopyOver(source, target) if Path(source).exists():
                    with self._mixing():
                        shutil.copytree(source, target, dirs_exist_ok=True)
                case CopyPart(source, target, part) if _all_exist(target, f"{source}/{part}"):
                    with self._mixing():
                        shutil.rmtree(Path(target, part), ignore_errors=True)
                        shutil.copytree(Path(source, part), Path(target, part))
                case Delete(place):
                    shutil.rmtree(place, ignore_errors=True)
                case Machine(number):
                    self._use_machine(number)
                case Stop():
                    signal.raise_signal(signal.SIGINT)

    def check_earlier_handles(self):
        for run in self._handles[-3:]:
            with suppress(jaxtrain.JaxtrainError):
                self._assert_whole(run)

    @contextmanager
    def _mixing(self):
        trained = {*versions().values()}
        yield
        self._is_mixed = True
        self._mixtures |= {*versions().values()} - trained

    def _use_machine(self, number):
        self._machine, folder = number, Path(MACHINES, str(number)).absolute()
        if not folder.exists():
            folder.mkdir(parents=True)
            (self._cache / "compilation").mkdir(parents=True, exist_ok=True)
            (folder / "compilation").symlink_to(self._cache / "compilation")
        self._setenv("JAXTRAIN_CACHE", str(folder))

    def _train(self, command):
        places = [*filter(None, (command.output, command.mirror))]
        before, files, line = versions(), every_byte(), len(self.log) - 1
        expected, scored, mixed = self._expected(command, places), [], mixed_folders()

        def pause():
            nonlocal before, files, expected, mixed
            if len(scored) == command.at and line == len(self.log) - 1:
                wait_for_other_threads()
                assert_nothing_lost(before, self._mixtures)
                self._while_live(command.meanwhile)
                before, files, expected = versions(), every_byte(), ANYTHING
                mixed = mixed_folders()

        def watch(record):
            if record["split"] == "validation":
                scored.append(record["step"])
                self._scores[record["loss"]] = command.seed, command.data
                pause()

        run, outcome = None, "done"
        try:
            with on_devices(1), once_planned(pause):
                run = jaxtrain.train(_config(command), callbacks=[watch], restart=command.restart)
        except KeyboardInterrupt:
            if not any(isinstance(event, Stop) for event in command.meanwhile):
                raise
            outcome = "stopped"
        except jaxtrain.JaxtrainError as error:
            outcome = "failed" if scored else "refused"
            self._has_failed |= bool(scored)
            self.log[line] += f"  # {' '.join(str(error).split())}"
        self.log[line] += f"  # {outcome}, with steps {scored}"

        assert_nothing_lost(before, self._mixtures)
        left = mixed_folders()
        for place, parts in mixed.items():
            assert parts in left.values(), f"{place} has lost a part of one of its runs"
        for place in left:
            with pytest.raises(jaxtrain.UserError, match="parts of different runs"):
                jaxtrain.load(place)
        if outcome == "refused":
            changed = sorted({name for name, _ in files.items() ^ every_byte().items()})
            assert changed[:5] == [], "a refused command has written"
        assert outcome in expected
        if run:
            held = [version_in(place) for place in places]
            assert held[0] and held == [held[0]] * len(places), f"{places} hold {held}"
            assert (held[0].seed, held[0].data) == (command.seed, command.data)
            assert run.summary["steps"] == command.epochs
            self._handles.append(run)
        after = versions()
        changed = {
            after[p]: p for p in sorted(after) if after[p] != before.get(p) and MACHINES not in p
        }
        for place in sorted(changed.values() - left.keys()):
            # A mixture that a restart has moved aside is still one, and may be refused.
            with suppress(*[jaxtrain.JaxtrainError] * (self._is_mixed and place not in places)):
                self._assert_loads(place)

    def _while_live(self, events):
        machine, self._live = self._machine, self._live + 1
        self.play(events)
        self._live -= 1
        self._use_machine(machine)

    def _expected(self, command, places):
        """How it may end if it is left alone."""
        own, asked = version_in(command.output), (command.seed, command.data)
        if command.restart:
            return EITHER if self._live else DONE
        if self._is_mixed:
            return REFUSED if mixed_folders().keys() & places else EITHER
        if own and ((own.seed, own.data) != asked or len(own.steps) > command.epochs):
            return REFUSED
        copies = [version_in(place) for place in places if Path(place).exists()]
        if not copies:  # After a failure, the staged run may be one that never reached Drive.
            return EITHER if self._live or self._has_failed else DONE
        can_grow = all(Path(p, "checkpoints").exists() for p in places if Path(p).exists())
        is_plain = own and copies == [own] * len(copies) and own.planned <= command.epochs
        return DONE if is_plain and can_grow and not self._live else EITHER

    def _assert_loads(self, place):
        version, loss = version_in(place), self._assert_whole(jaxtrain.load(place))
        assert self._scores[loss] == (version.seed, version.data), f"{place} mixes two runs"

    def _assert_whole(self, run):
        """Its weights, summary and history are of one version. Returns the loss that they share."""
        with on_devices(1):
            found = pytest.approx(run.evaluate(HELD_OUT)["loss"], rel=1e-6)
        if run.summary["validation"] or run.summary["status"] == "finished":
            assert run.summary["validation"]["loss"] == found, f"{run} has another's summary"
        assert found in run.history["val_loss"], f"{run} has another's history"
        return next(loss for loss in self._scores if loss == found)


def _all_exist(*places):
    return all(map(os.path.exists, places))


def _config(command):
    return {
        "output": command.output,
        "seed": command.seed,
        "model": {"name": "mlp", "hidden": []},
        "data": {"train": command.data, "validation": HELD_OUT},
        "optimizer": {"name": "sgd", "learning_rate": 0.5, "schedule": "linear"},
        "training": {"epochs": command.epochs, "batch_size": 8},
        "checkpoint": {"mirror": command.mirror, "every": "epoch", "drive_speed": "1000GB"},
        "logging": {"tensorboard": False},
    }

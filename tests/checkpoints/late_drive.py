"""A Drive that acknowledges at once, uploads late, slowly and out of order, and loses the rest."""

import json
import random
import shutil
import types
import zlib
from pathlib import PurePosixPath

from jaxtrain.checkpoints import drive
from tests.checkpoints.runs import tree


class LateDrive:
    """Time is simulated, for jaxtrain's estimates too. Removals overtake uploads."""

    def __init__(self, folder, monkeypatch, seed, bytes_per_second):
        self.folder, self._monkeypatch = folder, monkeypatch
        self.now = self._busy_until = 1e9
        self._random, self._speed = random.Random(seed), bytes_per_second
        self._written, self._arrivals = {}, []
        monkeypatch.setattr(drive, "time", types.SimpleNamespace(time=lambda: self.now))
        self.root = self.new_machine({})

    def new_machine(self, files):
        """Mounts these files beside an empty cache, and returns `MyDrive`."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self._monkeypatch.setenv("JAXTRAIN_DRIVE", str(self.folder / "drive"))
        self._monkeypatch.setenv("JAXTRAIN_CACHE", str(self.folder / "cache"))
        (root := self.folder / "drive" / "MyDrive").mkdir(parents=True)
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return root

    def queue_changes(self):
        before, self._written = self._written, tree(self.root)
        changed = sorted(n for n in before | self._written if before.get(n) != self._written.get(n))
        self._random.shuffle(changed)
        # A change replaces whatever was still to be sent of that file.
        self._arrivals = [a for a in self._arrivals if a[0] <= self.now or a[1] not in changed]
        for name in changed:
            if name in before:  # Opening a file to write it empties it.
                self._arrivals.append((self.now + self._random.uniform(0, 1), name, b""))
            if (content := self._written.get(name)) is None:
                self._arrivals.append((self.now + self._random.uniform(1, 2), name, None))
            else:
                self._busy_until = max(self._busy_until, self.now) + len(content) / self._speed
                moment = self._busy_until + self._random.uniform(2, 50)
                self._arrivals.append((moment, name, content))

    def after_a_checkpoint_arrived(self):
        """What the cloud holds at each moment from then on."""
        cloud, has_had_one = {}, False
        for _, name, content in sorted(self._arrivals, key=lambda arrival: arrival[0]):
            cloud = {n: c for n, c in (cloud | {name: content}).items() if c is not None}
            has_had_one = has_had_one or bool(whole_steps(cloud))
            if has_had_one:
                yield cloud


def whole_steps(files):
    def is_whole(manifest):
        listed = json.loads(files[manifest])["content"]["files"]
        found = {name: files.get(manifest.replace("manifest.json", name)) for name in listed}
        return all(c is not None and [len(c), zlib.crc32(c)] == listed[n] for n, c in found.items())

    manifests = (name for name in files if name.endswith("/manifest.json") and files[name])
    return sorted(int(PurePosixPath(m).parent.stem) for m in manifests if is_whole(m))

"""Brings a run back from its mirror, and puts back a local run's damaged or missing files.

Only what passes its checksum is trusted.
"""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jaxtrain import atomic
from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of_path
from jaxtrain.checkpoints.contents import Contents, Index, step_of
from jaxtrain.checkpoints.manifest import MANIFEST, Checkpoint, if_whole, newest_whole
from jaxtrain.checkpoints.ownership import (
    BOOKKEEPING,
    COPIED,
    FILES,
    FOLDERS,
    RECORD,
    RECORDS,
    SEAL,
    SEALED,
    carry_over,
    changed_files,
    discard_checkpoint,
    has_whole_record,
    is_whole_record,
    rescue,
    sealed_files,
    set_aside,
    spare_users_predictions,
)
from jaxtrain.checkpoints.remote import RemoteFolder
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)


class Download:
    """Copies a mirror's whole files into a local folder."""

    def __init__(self, contents: Contents, folder: Path, is_cache: bool = False) -> None:
        """A folder that `is_cache` holds nothing of its own that could be lost."""
        self._remote, self._contents, self._folder = contents.remote, contents, folder
        self._is_cache, self._is_in_place = is_cache, contents.remote.path == folder

    def catch_up(self) -> bool:
        """Brings the run back if the mirror has a newer whole checkpoint, and says if it did."""
        local = newest_whole(self._folder / "checkpoints")
        for source in self._contents.checkpoint_folders():
            if local and step_of(source) <= local.step:
                break
            try:
                self._continue_from(source)
            except DamagedError as damage:
                if self._contents.was_copied(source):
                    logger.warning("%s/%s is damaged: %s.", self._remote, source, damage)
            else:
                logger.info("Brought step %d back from %s.", step_of(source), self._remote)
                return True
        if local:
            self._mend_best(local)
        elif self._contents.had_checkpoint:
            raise JaxtrainError(
                f"Every checkpoint in {self._remote} is damaged, so the run cannot continue. "
                "Nothing was changed. If the files are still being uploaded, try again later. "
                "Otherwise put back a good copy, or start again with --restart."
            )
        elif self._contents.index.files and (
            not (self._folder / RECORD).exists()
            or (self._contents.index.under("model") and not (self._folder / "model").exists())
        ):
            with suppress(DamagedError):
                self.files(self.sound_index())
        return False

    def mend_in_place(self) -> None:
        """For a folder that is itself the mirror: puts whole content under every plain name."""
        self.catch_up()
        local = newest_whole(self._folder / "checkpoints")
        try:
            index = self._index_for(local) if local else self.sound_index()
        except DamagedError as damage:
            raise JaxtrainError(f"The run in {self._remote} is damaged: {damage}.") from damage
        self._files_at(local.step if local else 0, index)

    def sound_index(self) -> Index:
        """The newest index whose records are all whole."""
        for index in self._contents.indexes:
            records = {name: index.files[name] for name in RECORDS if name in index.files}
            lost = [name for name, c in records.items() if not self._contents.whole_copy(name, c)]
            if not lost:
                return index
        raise DamagedError(f"{lost[0]} fails its checksum")

    def files(self, index: Index, with_summary: bool = True) -> None:
        """Fetches all but the checkpoints. Damage is left out, but a cache needs its weights."""
        for top in (*FOLDERS, *(name for name in FILES if name not in RECORDS)):
            try:
                self._entry(top, index.under(top))
            except DamagedError as damage:
                if self._is_cache and top in SEALED:
                    raise DamagedError(f"{top}/ fails its checksums") from damage
                if not self._is_cache:  # A reader does without, and a live upload may be the cause.
                    logger.warning("Left out %s/%s: %s.", self._remote, top, damage)
                self._entry(top, {})
                with_summary &= top != "model"
        for name in RECORDS:
            wanted = with_summary or name != "summary.json"
            self._entry(name, index.under(name) if wanted else {})

    def _continue_from(self, source: str) -> None:
        checkpoint = self._contents.checkpoints.get(source)
        if checkpoint is None:
            raise DamagedError(f"{MANIFEST} is missing or fails its checksum")
        index = self._index_for(checkpoint)
        # The checkpoint is committed last, so that a kill before then repeats all of this.
        with atomic.replacing_folder(self._local(checkpoint.step)) as target:
            self._checkpoint(source, target)
            self._mend_best(checkpoint)
            self._files_at(checkpoint.step, index)

    def _index_for(self, checkpoint: Checkpoint) -> Index:
        """On Drive it may arrive before the records do. Its own copies then stand in for them."""
        try:
            index = self.sound_index()
            if index.covers is None or index.covers < checkpoint.step:
                raise DamagedError("metrics.jsonl does not reach it")
        except DamagedError:
            if not checkpoint.files.keys() >= set(COPIED):
                raise
            index = self._contents.index
            return replace(index, files={n: c for n, c in index.files.items() if n not in RECORDS})
        return index

    def _files_at(self, step: int, index: Index) -> None:
        # A summary from a later step would call the run finished when it is not.
        self.files(index, with_summary=step >= max(index.steps, default=0))

    def _mend_best(self, checkpoint: Checkpoint) -> None:
        best = checkpoint.best_step
        if best is None or best == checkpoint.step or if_whole(self._local(best)):
            return
        for source, candidate in self._contents.checkpoints.items():
            if candidate.step == best:
                with suppress(DamagedError), atomic.replacing_folder(self._local(best)) as target:
                    self._checkpoint(source, target)

    def _local(self, step: int) -> Path:
        return self._folder / "checkpoints" / str(step)

    def _checkpoint(self, source: str, target: Path) -> None:
        checkpoint = self._contents.checkpoints[source]
        for name, checksum in checkpoint.files.items():  # Before any slow download begins.
            if self._remote.sizes.get(f"{source}/{name}") != checksum.size:
                raise DamagedError(f"{name} is missing or cut short")
        for name, checksum in checkpoint.files.items():
            self._contents.download(f"{source}/{name}", checksum, target / name)
        (target / MANIFEST).write_bytes(checkpoint.to_bytes())

    def _entry(self, top: str, files: dict[str, Checksum]) -> None:
        """Makes the local file or folder `top` hold exactly `files`."""
        path = self._folder / top
        if path.is_file() and checksum_of_path(path) != files.get(top):
            spare_users_predictions(self._folder, top)
        is_kept = top in SEALED and not self._is_cache
        wanted = {self._folder / name: checksum for name, checksum in files.items()}
        paths = wanted if is_kept and files else [path, *path.rglob("*")]
        if {p: checksum_of_path(p) for p in paths if p.is_file()} == wanted:
            return
        if not files and is_kept:
            # An earlier model that is whole is better than none.
            if changed_files(path) or (self._is_in_place and not sealed_files(path)):
                set_aside(self._folder, top)
        elif not files:
            (atomic.remove_folder if path.is_dir() else Path.unlink)(path)
        else:
            replacing = atomic.replacing_folder if top in FOLDERS else atomic.replacing_file
            with replacing(path) as target:
                for name, checksum in files.items():
                    self._contents.fetch(name, checksum, target / Path(name).relative_to(top))
                if is_kept and not self._is_in_place:
                    rescue(path, target)
                elif is_kept:  # Changed files are torn copies; only added ones are the user's.
                    for added in [p for p in path.glob("*") if not (target / p.name).exists()]:
                        carry_over(added, target / added.name)


def mend_from_checkpoint(folder: Path) -> None:
    """Replaces damaged records with the newest checkpoint's copies of them."""
    if (checkpoint := newest_whole(folder / "checkpoints")) is None:
        return
    for name in checkpoint.files.keys() & COPIED:
        path, saved = folder / name, folder / "checkpoints" / str(checkpoint.step)
        found, copy = path.read_bytes() if path.is_file() else b"", (saved / name).read_bytes()
        # Both go on changing after a checkpoint: the record by rewriting, the metrics by growing.
        is_whole = is_whole_record(found) if name == RECORD else found.startswith(copy)
        if not (is_whole and path.exists()):
            with atomic.replacing_file(path) as mended:
                mended.write_bytes(copy)
                _make_way(folder, name, saved)


def mend_from_mirror(folder: Path, contents: Contents, synced: bool) -> None:
    """`synced` says that the last command left the two alike, so that any difference is damage."""
    index, local = contents.index, newest_whole(folder / "checkpoints")
    step, summary = local.step if local else 0, checksum_of_path(folder / "summary.json")
    # With one of its two slots lost, the index that is left may be out of date.
    is_current = len(contents.indexes) == 2 and step == max(index.steps, default=0)
    ended_alike = summary == index.files.get("summary.json") and contents.final_step()
    if is_current and (synced or ended_alike):
        wanted = index.files
    else:
        wanted = {} if has_whole_record(folder) else index.under(RECORD)
        for top in (top for top in SEALED if not sealed_files(folder / top)):
            files = index.under(top)
            has_rest = all(
                checksum_of_path(folder / n) == files[n] for n in files if n != f"{top}/{SEAL}"
            )
            # The starting weights never change, so a checkpoint can verify the mirror's.
            if has_rest or (top == "base" and local and len(contents.indexes) == 2):
                wanted |= files
    for name, checksum in wanted.items():
        _put_back(folder, name, checksum, contents)
    for top in SEALED:
        listed = sealed_files(folder / top)
        for name in listed.keys() & changed_files(folder / top):
            _put_back(folder, f"{top}/{name}", listed[name], contents)


def adopt_copied_mirror(folder: Path) -> None:
    """Turns a mirror that is now used as `output` into a plain run folder, repairing torn files."""
    if not (folder / BOOKKEEPING).is_dir():
        return
    contents = Contents(RemoteFolder(str(folder)))
    Download(contents, folder).mend_in_place()
    for name in contents.checkpoint_folders():
        if name.endswith(".spare") or not contents.was_copied(name):
            discard_checkpoint(folder / name)
    atomic.remove_folder(folder / BOOKKEEPING)


def _put_back(folder: Path, name: str, checksum: Checksum, contents: Contents) -> None:
    if checksum_of_path(folder / name) != checksum:
        with suppress(DamagedError), atomic.replacing_file(folder / name) as mended:
            contents.fetch(name, checksum, mended)
            _make_way(folder, name, contents.remote)


def _make_way(folder: Path, name: str, source: object) -> None:
    set_aside(folder, name)
    logger.info("Mended %s from %s.", name, source)

"""Takes a run out of a mirror, trusting only what passes its checksum."""

import logging
from contextlib import suppress
from pathlib import Path

from jaxtrain.checkpoints import atomic
from jaxtrain.checkpoints.checksums import Checksum, DamagedError, checksum_of_path
from jaxtrain.checkpoints.contents import (
    FOLDERS,
    RECORDS,
    Contents,
    Index,
    checkpoint_folders,
    spare_name,
    step_of,
)
from jaxtrain.checkpoints.manifest import MANIFEST, Checkpoint, if_whole, newest_whole
from jaxtrain.checkpoints.place import Place
from jaxtrain.errors import JaxtrainError

logger = logging.getLogger(__name__)


class Download:
    def __init__(self, place: Place, contents: Contents, folder: Path) -> None:
        self._place, self._contents, self._folder = place, contents, folder

    def catch_up(self) -> None:
        """Brings the run back if the mirror has a newer whole checkpoint than the folder."""
        local = newest_whole(self._folder / "checkpoints")
        for source in checkpoint_folders(self._place):
            if local and step_of(source) <= local.step:
                break
            try:
                self._continue_from(source)
            except DamagedError as damage:
                if source in self._contents.checkpoints or self._was_copied(source):
                    logger.warning("%s/%s is damaged: %s.", self._place, source, damage)
            else:
                logger.info("Brought step %d back from %s.", step_of(source), self._place)
                return
        if local:
            self._mend_best(local)
        elif self._contents.had_checkpoint:
            raise JaxtrainError(
                f"Every checkpoint in {self._place} is damaged, so the run cannot continue. "
                "Nothing was changed. If the files are still being uploaded, try again later. "
                "Otherwise put back a good copy, or start again with --restart."
            )
        elif self._contents.index.files and not (self._folder / "run.json").exists():
            with suppress(DamagedError):
                self.files(self.sound_index())

    def mend_in_place(self) -> None:
        """For a folder that is itself the mirror: puts whole content under every plain name."""
        self.catch_up()
        local = newest_whole(self._folder / "checkpoints")
        try:
            index = self.sound_index()
        except DamagedError as damage:
            raise JaxtrainError(f"The run in {self._place} is damaged: {damage}.") from damage
        self._files_at(local.step if local else 0, index)

    def sound_index(self) -> Index:
        """The newest index whose records are all whole."""
        for index in self._contents.indexes:
            records = {name: index.files[name] for name in RECORDS if name in index.files}
            lost = [
                name
                for name, checksum in records.items()
                if not any(self._place.holds(n, checksum) for n in (name, spare_name(checksum)))
            ]
            if not lost:
                return index
        raise DamagedError(f"{lost[0]} fails its checksum")

    def files(self, index: Index, with_summary: bool = True) -> None:
        """Fetches all but the checkpoints. A folder that is not whole is left out."""
        for top in (*FOLDERS, "report.html"):
            try:
                self._entry(top, index.under(top))
            except DamagedError as damage:
                logger.warning("Left out %s/%s: %s.", self._place, top, damage)
                self._entry(top, {})
                with_summary &= top != "model"
        for name in RECORDS:
            wanted = with_summary or name != "summary.json"
            self._entry(name, index.under(name) if wanted else {})

    def _was_copied(self, source: str) -> bool:
        return step_of(source) in self._contents.index.steps

    def _continue_from(self, source: str) -> None:
        checkpoint = self._contents.checkpoints.get(source)
        if checkpoint is None:
            raise DamagedError(f"{MANIFEST} is missing or fails its checksum")
        index = self.sound_index()
        if index.covers is None or index.covers < checkpoint.step:
            raise DamagedError("metrics.jsonl does not reach it")
        # The checkpoint is committed last, so that a kill before then repeats all of this.
        with atomic.replacing_folder(self._local(checkpoint.step)) as target:
            self._checkpoint(source, target)
            self._mend_best(checkpoint)
            self._files_at(checkpoint.step, index)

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
            if self._place.sizes.get(f"{source}/{name}") != checksum.size:
                raise DamagedError(f"{name} is missing or cut short")
        for name, checksum in checkpoint.files.items():
            self._place.download(f"{source}/{name}", checksum, target / name)
        (target / MANIFEST).write_bytes(checkpoint.to_bytes())

    def _entry(self, top: str, files: dict[str, Checksum]) -> None:
        """Makes the local file or folder `top` hold exactly `files`."""
        path = self._folder / top
        found = {p: checksum_of_path(p) for p in [path, *path.rglob("*")] if p.is_file()}
        if found == {self._folder / name: checksum for name, checksum in files.items()}:
            return
        if not files:
            (atomic.remove_folder if path.is_dir() else Path.unlink)(path)
            return
        with (atomic.replacing_folder if top in FOLDERS else atomic.replacing_file)(path) as target:
            for name, checksum in files.items():
                self._file(name, checksum, target / Path(name).relative_to(top))

    def _file(self, name: str, checksum: Checksum, target: Path) -> None:
        for source in (name, spare_name(checksum)):
            if self._place.sizes.get(source) == checksum.size:
                with suppress(DamagedError):
                    return self._place.download(source, checksum, target)
        raise DamagedError(f"{name} is missing or fails its checksum")

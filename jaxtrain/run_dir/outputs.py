"""What `--out` may name: a new file, or an earlier output of the same command."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxtrain.checkpoints.drive import check_mounted
from jaxtrain.checkpoints.ownership import INDEX, OWN_NAMES, PREDICTIONS, is_run_folder
from jaxtrain.errors import UserError
from jaxtrain.run_dir import group

_KEPT_FOR_RUNS = OWN_NAMES - {PREDICTIONS["validation"]}
"""A script may already give that name to `predict`, but not in a fold, which is scored by it."""


def check_out(
    out: Path,
    inputs: Iterable[Path] = (),
    is_earlier_output: Callable[[Path], bool] = lambda path: False,
    run_file: str | None = None,
) -> None:
    """`run_file` is the one file of a run that this command writes too."""
    path = Path(os.path.realpath(out))
    check_mounted(path)
    for run in path.parents:
        name = path.relative_to(run)
        is_fold = run.parent.name == "folds" and (run.parent.parent / INDEX).exists()
        is_runs = name.parts[0] in (OWN_NAMES if is_fold else _KEPT_FOR_RUNS) and is_run_folder(run)
        is_groups = name.parts[0] in group.FILES and (run / INDEX).exists()
        if (is_runs or is_groups) and str(name) != run_file:
            raise UserError(f"--out: {out} belongs to the run in {run}. Choose another name.")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise UserError(f"--out: writing {out} would overwrite an input. Choose another name.")
    if path.is_file() and path.stat().st_size and not is_earlier_output(path):
        raise UserError(
            f"--out: {out} already exists, and is not an earlier output of this command. Choose "
            "another name, or delete that file."
        )
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"--out: {folder} is not a folder that can be written to.")


def file_named(out: str | os.PathLike[str]) -> Path:
    """`Path` would drop a last slash, and the folder that the user meant would become a file."""
    if os.fspath(out).endswith("/"):
        raise UserError(f"--out: {out} names a folder, and this writes one file. Add its name.")
    # Files are replaced by renaming, which would replace a link and not what it points to.
    return Path(os.path.realpath(out) if Path(out).is_symlink() else out)


def starts_with(marks: bytes) -> Callable[[Path], bool]:
    """Tells a file by something in its first few kilobytes."""

    def has_marks(path: Path) -> bool:
        with path.open("rb") as file:
            return marks in file.read(2**14)

    return has_marks

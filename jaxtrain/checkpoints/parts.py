"""Tells whether the parts of a run folder are all of one run. A copy by hand can mix them.

Each holds the run's id: a checkpoint in its copy of `run.json`, and `model/` in its seal, which is
never exported or pushed. A part that is damaged, or is from the first release, has none.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from jaxtrain.checkpoints.ownership import RECORD, SEAL, is_whole_record, parsed, sealed_for
from jaxtrain.errors import UserError


class MixedError(UserError):
    def __init__(self, place: object, runs: Iterable[list[str]]) -> None:
        listed = "".join(f"\n  run {n}: {', '.join(names)}" for n, names in enumerate(runs, 1))
        super().__init__(
            f"{place} holds parts of different runs:{listed}\nMove those of the run that you do "
            "not want out of it, or train with --restart to move it all aside."
        )


def check_parts(
    place: object,
    read: Callable[[str], bytes],
    checkpoints: Iterable[str],
    owner: dict[str, str | None] | None = None,
) -> None:
    """A mirror gives an `owner`, by name and id, in place of its `run.json`."""

    def content(name: str) -> bytes:
        with suppress(OSError):  # It may be missing, or be pruned meanwhile.
            return read(name)
        return b""

    def id_in(name: str) -> str | None:
        return parsed(record)["id"] if is_whole_record(record := content(name)) else None

    ids = {"model": sealed_for(content(f"model/{SEAL}"))}
    ids |= {folder: id_in(f"{folder}/{RECORD}") for folder in checkpoints}
    if not any(ids.values()):
        return  # A new run takes over the records of one that saved nothing.
    if (summary := parsed(content("summary.json"))).get("steps"):
        ids["summary.json"] = summary.get("run_id")
    runs: dict[str, list[str]] = {}
    for name, run_id in (({RECORD: id_in(RECORD)} if owner is None else owner) | ids).items():
        if run_id:
            runs.setdefault(str(run_id), []).append(name)
    if len(runs) > 1:
        raise MixedError(place, runs.values())


def check_folder(folder: Path, place: object) -> None:
    """`place` is what the user calls it."""
    steps = sorted(int(path.name) for path in folder.glob("checkpoints/*") if path.name.isdecimal())
    checkpoints = [f"checkpoints/{step}" for step in steps]
    check_parts(place, lambda name: (folder / name).read_bytes(), checkpoints)

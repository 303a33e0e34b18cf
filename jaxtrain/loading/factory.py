"""Imports the `build` that a config or a command names, from its file as that now is.

Python knows a module by its name, and its bytecode by the file's size and second. In a notebook
that would train another folder's `model.py`, or the code from before an edit.
"""

import importlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

from jaxtrain.errors import UserError
from jaxtrain.loading.own import Build


def import_factory(name: str) -> Build:
    """`module:function` or `file.py:function`, looked for from the working folder."""
    where, _, function = name.rpartition(":")
    path = Path(where)
    is_file = path.suffix == ".py"
    folder, module = (path.parent, path.stem) if is_file else (Path(), where)
    _FINDER.look_in(folder.resolve())
    found = None
    try:
        if module and (path.is_file() or not is_file):
            found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The user's module is there, and lacks something of its own.
    if found and is_file and not path.samefile(getattr(found, "__file__", None) or "."):
        raise UserError(f"The factory's file {path} has the name of another module. Rename it.")
    if not callable(build := getattr(found, function, None)):
        raise UserError(
            f"Cannot find the factory {name}. Write it as module:function, and run the command in "
            "the folder that holds the module."
        )
    return build


class _Finder:
    """Has the modules in one folder read from their source, whenever they come to be imported."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self.sources: dict[str, tuple[Path, bytes]] = {}
        """The file of each module that it has read, and what that held."""

    def look_in(self, folder: Path) -> None:
        """Forgets another folder's modules; and all of this one's, if any has been edited."""
        if folder != self._folder:
            self._forget(self.sources)
        if self._folder and str(self._folder) in sys.path:  # The entry that the last call added.
            sys.path.remove(str(self._folder))
        sys.path.insert(0, str(folder))
        self._folder = folder
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        importlib.invalidate_caches()
        # The user may have imported some, and set their globals, so those stay if they can.
        theirs = {
            name: Path(file)
            for name in sys.modules.keys() - self.sources.keys()
            if (file := _file_of(name)) and self._holds(name)
        }
        is_edited = any(not f.is_file() or f.read_bytes() != s for f, s in self.sources.values())
        if is_edited or any(_may_be_stale(file, folder) for file in theirs.values()):
            self._forget([*self.sources, *theirs])

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self._holds(name) else None
        if not (spec and isinstance(spec.loader, SourceFileLoader)):
            return None
        if Path(spec.loader.path).is_relative_to(str(self._folder)):
            spec.loader = _Loader(name, spec.loader.path)
        return spec

    def _holds(self, name: str) -> bool:
        if self._folder is None or name.partition(".")[0] in ("jaxtrain", "__main__"):
            return False
        place = self._folder / name.replace(".", "/")
        return Path(f"{place}.py").is_file() or (place / "__init__.py").is_file()

    def _forget(self, names: Iterable[str]) -> None:
        tops = {name.partition(".")[0] for name in names}
        for name in [name for name in [*sys.modules] if name.partition(".")[0] in tops]:
            del sys.modules[name]
        self.sources.clear()


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        _FINDER.sources[fullname] = Path(self.path), source
        return self.source_to_code(source, self.path)


def _file_of(name: str) -> str:
    """Empty unless the imported module is the user's own."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return ""
    # Asking a lazy module for an attribute would load it.
    with suppress(AttributeError, KeyError):
        file = object.__getattribute__(sys.modules[name], "__dict__")["__file__"] or ""
        return "" if "site-packages" in file or "dist-packages" in file else file
    return ""


def _may_be_stale(file: Path, folder: Path) -> bool:
    """Whether it hides the folder's module of its name, or was written since Python started."""
    import psutil

    is_here = file.is_file() and file.resolve().is_relative_to(folder)
    return not is_here or file.stat().st_ctime > psutil.Process().create_time()


_FINDER = _Finder()

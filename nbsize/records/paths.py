"""Shortens paths and source lines for output that gets shared, so that no private folder shows."""

import os
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from nbsize.records.trace import SourceLine

#: All that comes before a package's name, or before a module of Python's own library.
_INSTALLED = re.compile(r".*/(?:(?:site|dist)-packages|lib/python3\.\d+t?)/")
_HOME = re.compile(r"(?:.*/(?:home|Users)/[^/]+|/root|~)/?", re.IGNORECASE)
_PROJECT_MARKERS = (".git", "pyproject.toml", "setup.py")
_LONGEST_PATH = 4096

_NAME = r"""[^\s/\\'"`,;:()<>\[\]{}|]+"""
#: A path that could lead out of the project: absolute, from a home folder, or upwards.
_PATH_IN_TEXT = re.compile(
    rf"""
    (?<=['"])(?:/|~/|[A-Za-z]:[\\/]|\\\\)[^'"\n]*[\\/][^'"\n]*(?=['"])  # quoted, so with any spaces
    | (?<![\w\\])(?:[A-Za-z]:[\\/]+|\\\\+)(?:{_NAME}(?:\ {_NAME}){{0,4}}\\+|{_NAME}/)+(?:{_NAME})?
    | (?:file://|(?<![\w/.~*)\]}}>-]))(?:~|\.\.|/{_NAME})(?:/+{_NAME})+/?
    """,
    re.VERBOSE,
)
_REST_OF_PATH = re.compile(rf"(?:/*{_NAME})*")

_MARIMO_CELL = re.compile(r"__marimo__cell_(.+?)_[^_/\\]*\.py$")
#: A terminal's IPython, and Jupyter before ipykernel 6, put the cell's number in its file's name.
_NUMBERED_CELL = re.compile(r"<ipython-input-(\d+)-\w+>$")


def short_path(path: str) -> str:
    """A path on this machine, as ``package/file.py`` or from its project's folder.

    A file that is in no package and no project has only its name.
    """
    if _is_foreign(path):
        return short_foreign_path(path)
    file = Path(os.path.abspath(os.path.expanduser(path)))
    if file == Path(os.path.expanduser("~")):
        return "~"
    projects = (folder.as_posix() for folder in file.parents if _is_project(folder))
    in_project = short_foreign_path(file.as_posix(), projects)
    packages = list(takewhile(lambda folder: os.path.isfile(folder / "__init__.py"), file.parents))
    if not packages or _INSTALLED.match(file.as_posix()):
        return in_project
    return file.relative_to(packages[-1].parent).as_posix()


def short_foreign_path(path: str, projects: Iterable[str] = ()) -> str:
    """A path that may be another machine's, from the innermost of ``projects`` that it is in."""
    path = _with_slashes(path)
    if installed := _INSTALLED.match(path):
        return path[installed.end() :]
    if _HOME.fullmatch(path):
        return "~"
    file = PurePosixPath(path)
    roots = [PurePosixPath(_with_slashes(project)) for project in projects]
    inside = [file.relative_to(root) for root in roots if root in file.parents and _is_own(root)]
    return min((str(item) for item in inside if ".." not in item.parts), key=len, default=file.name)


def with_short_paths(text: str) -> str:
    """Any text, such as another library's error, with each path in it shortened."""
    parts, position = [], 0
    while match := _PATH_IN_TEXT.search(text, position):
        end = _end_past_spaces(text, match.start(), match.end())
        found = text[match.start() : end].removeprefix("file://")
        path = found.rstrip(".")
        # A message that was cut short may end in the name of a folder.
        shown = "..." if found.endswith("...") else short_path(path) + found[len(path) :]
        parts += [text[position : match.start()], shown]
        position = end
    return "".join(parts) + text[position:]


def source_texts(
    lines: Sequence[SourceLine | None], projects: Collection[str] | None = None
) -> list[str | None]:
    """Each as ``package/file.py:line``, or by the name that a notebook's cell shows.

    ``projects`` is for a run that may have been on another machine: its scripts' folders.
    """
    files = {path: _file_name(path, projects) for path in {line[0] for line in lines if line}}
    texts = {line: f"{files[line[0]]}:{line[1]}" for line in set(lines) if line}
    return [texts[line] if line else None for line in lines]


def _end_past_spaces(text: str, start: int, end: int) -> int:
    """Only the disk can tell whether a space or a bracket ends a path or is in a folder's name."""
    while (slash := text.find("/", end, start + _LONGEST_PATH)) >= 0:
        if _is_foreign(text[start:slash]) or not os.path.isdir(text[start:slash]):
            break
        rest = _REST_OF_PATH.match(text, slash + 1)
        end = rest.end() if rest else slash + 1
    return end


def _is_project(folder: Path) -> bool:
    is_marked = any(os.path.exists(folder / name) for name in _PROJECT_MARKERS)
    return (is_marked or _is_current(folder)) and not _holds_projects(folder)


def _is_current(folder: Path) -> bool:
    try:
        return folder.samefile(os.curdir)
    except (OSError, ValueError):
        return False


def _holds_projects(folder: Path) -> bool:
    """A notebook is often started in a home folder, and dotfiles give one a ``.git``."""
    shared = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())
    return any(item.is_relative_to(folder) for item in shared)


def _is_own(root: PurePosixPath) -> bool:
    """Whether a folder can be one project's: not a drive, a home folder or what holds those."""
    is_top = not root.name or root.name.endswith(":") or root.name.lower() in ("home", "users")
    return not is_top and not _HOME.fullmatch(str(root))


def _is_foreign(path: str) -> bool:
    """Looking for another machine's share would go over the network."""
    is_share = path.startswith(("\\\\", "//"))
    return is_share or (os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", path) is not None)


def _with_slashes(path: str) -> str:
    return re.sub(r"[\\/]+", "/", path)


def _file_name(path: str, projects: Collection[str] | None) -> str:
    if cell := _cell_name(path):
        return cell
    # Generated code has a name such as `<string>`, in which torch.fx also says where it is from.
    if path.startswith("<"):
        return with_short_paths(path)
    return short_path(path) if projects is None else short_foreign_path(path, projects)


def _cell_name(path: str) -> str | None:
    if match := _MARIMO_CELL.search(path):
        return f"Cell {match[1]}"
    if match := _NUMBERED_CELL.match(path):
        return f"Cell In[{match[1]}]"
    # A kernel names a cell's file by a hash of its code, and only the shell knows its number.
    ipython = sys.modules.get("IPython")
    compiler = getattr(ipython.get_ipython(), "compile", None) if ipython else None
    format_name = getattr(compiler, "format_code_name", None)
    words = format_name(path) if format_name else None
    return " ".join(words) if words else None

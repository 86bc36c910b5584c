"""What the readers of all checkpoint formats share: their result, their errors and their checks."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from nbsize.readers.sharing import Claim
from nbsize.records.inventory import Shape
from nbsize.records.limits import (
    MAX_HEADER_BYTES,
    MAX_HEADER_VALUES,
    MAX_NAME_LENGTH,
    MAX_SHARDS,
    MAX_TENSORS,
)

#: As in ``model-00001-of-00004.safetensors``.
SHARD_NAME = re.compile(r"(?P<stem>.*-)(?P<number>\d{1,6})(?P<rest>-of-(?P<count>\d{1,6})\..*)")


@dataclass(slots=True)
class FileEntry:
    """One dense tensor in a file."""

    key: str
    shape: Shape
    dtype: str
    claim: Claim
    device: str | None = None
    #: For a saved tensor that consists of several dense ones, this part's name, as ``.scale``.
    part: str = ""
    #: On the part that holds the values, the shape that the file gives for the whole tensor.
    logical_shape: Shape | None = None
    #: Set if the format says what it is. Blocks have quantized weights and scales together.
    known_as: Literal["blocks", "buffer"] | None = None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Its size if it shared nothing."""
        return math.prod(self.claim.shape) * self.claim.itemsize


@dataclass(slots=True)
class OptimizerState:
    """What an optimizer keeps for one parameter, or else for no parameter in particular."""

    entries: list[FileEntry]
    #: The start of the entries' keys, such as ``optimizer.state.3``. None if of no parameter.
    prefix: str | None = None
    #: The parameter's key, where the file names it.
    parameter: str | None = None


@dataclass
class FileContents:
    weights: list[FileEntry] = field(default_factory=list)
    optimizer: list[OptimizerState] = field(default_factory=list)
    #: All other tensors: averaged weights, random states, metrics.
    other: list[FileEntry] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    #: Whether the keys come in the model's order, which safetensors does not keep.
    ordered: bool = True
    #: The files that were read.
    files: list[Path] = field(default_factory=list)

    def extend(self, more: "FileContents") -> None:
        self.weights += more.weights
        self.optimizer += more.optimizer
        self.other += more.other
        self.assumptions += more.assumptions
        self.ordered &= more.ordered
        self.files += more.files


def unreadable(path: Path | str, cause: str) -> ValueError:
    return ValueError(f"Cannot read {path}: {cause}")


def check_length(path: Path, size: int, needed: int) -> None:
    if size < needed:
        raise unreadable(path, f"it is truncated, at {size:,} bytes of at least {needed:,}.")


def check_count(path: Path | str, count: int, what: str, most: int) -> None:
    if count > most:
        cause = f"it has {count:,} {what}, and the limit is {most:,}."
        raise unreadable(path, f"it is oversized or damaged: {cause}")


def check_names(path: Path, names: Collection[str]) -> None:
    """Refuses too many or too long names, before any work is done for each tensor."""
    check_count(path, len(names), "tensors", MAX_TENSORS)
    longest = max(map(len, names), default=0)
    check_count(path, longest, "characters in one tensor's name", MAX_NAME_LENGTH)


def is_size(value: object) -> bool:
    """Whether a number from a file can be a count, an offset or a dimension."""
    return type(value) is int and 0 <= value < 2**56


def is_shape(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= 64
        and all(map(is_size, value))
        and is_size(math.prod(value))
    )


# For indexes, manifests and split formats, in which one file lists others.


def read_json(path: Path, kind: type, name: str = "", largest: int = MAX_HEADER_BYTES) -> Any:
    """``name`` is what errors call the file, where the user does not know it by its path."""
    known_as = name or path
    if not path.is_file():
        raise FileNotFoundError(
            f"Cannot read {known_as}: it is not a file, or it is a broken link."
        )
    if (size := path.stat().st_size) > largest:
        raise unreadable(known_as, f"it is oversized for a config or an index, at {size:,} bytes.")
    content = parse_json(known_as, path.read_bytes(), "its JSON is truncated or damaged")
    if not isinstance(content, kind):
        raise unreadable(known_as, f"its JSON is not a {kind.__name__}.")
    return content


def parse_json(path: Path | str, data: bytes, if_damaged: str) -> Any:
    """Three bytes of JSON can become seventy in memory, so its values are counted beforehand."""
    values = sum(map(data.count, (b",", b"[", b"{")))
    check_count(path, values, "values in its JSON", MAX_HEADER_VALUES)
    try:
        # From bytes, json recognises UTF-16 and byte order marks.
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"{if_damaged} ({error}).") from None


def shard_names(shard: Path, first: int) -> list[str]:
    """The names of all shards in this one's set, from ``first`` to the number after "of"."""
    name = SHARD_NAME.fullmatch(shard.name)
    assert name is not None
    width, count = len(name["number"]), int(name["count"])
    check_count(shard, count, "shards", MAX_SHARDS)
    return [f"{name['stem']}{n:0{width}}{name['rest']}" for n in range(first, count + 1)]


def inside(listing: Path, folder: Path, name: str) -> Path:
    """The path that ``listing`` means by ``name``."""
    relative = PurePosixPath(name.replace("\\", "/"))
    if relative.is_absolute() or ".." in relative.parts:
        raise unreadable(listing, f"it lists {name!r}, which is outside its folder.")
    return folder / relative


def require_shards(whole: Path, folder: Path, names: Iterable[str]) -> list[Path]:
    shards = [inside(whole, folder, name) for name in names]
    if missing := [shard.name for shard in shards if not os.path.exists(shard)]:
        more = f", as are {len(missing) - 1} more of its {len(shards)}" if len(missing) > 1 else ""
        raise FileNotFoundError(f"Cannot read {whole}: the shard {missing[0]} is missing{more}.")
    return shards


def joined_shards(whole: Path, parts: Mapping[Path, FileContents]) -> FileContents:
    check_count(whole, sum(len(part.weights) for part in parts.values()), "tensors", MAX_TENSORS)
    contents = FileContents()
    homes: dict[str, Path] = {}
    for shard, part in parts.items():
        for entry in part.weights:
            if (home := homes.setdefault(entry.key, shard)) != shard:
                raise unreadable(whole, f"{entry.key!r} is in both {home.name} and {shard.name}.")
        contents.extend(part)
    return contents

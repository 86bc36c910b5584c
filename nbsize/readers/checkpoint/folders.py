"""Reads the checkpoint at a path: a file, a set of shards or a folder."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbsize.libraries import hub
from nbsize.readers.checkpoint import gguf, manifests
from nbsize.readers.checkpoint.distributed import DATA_SUFFIX
from nbsize.readers.checkpoint.file_contents import (
    SHARD_NAME,
    FileContents,
    check_count,
    check_names,
    joined_shards,
    read_json,
    require_shards,
    shard_names,
    unreadable,
)
from nbsize.readers.checkpoint.formats import head_of, is_json, read_file
from nbsize.readers.checkpoint.sections import flattened_states, separate_averages
from nbsize.readers.checkpoint.weight_files import (
    looks_like_weights,
    no_weights,
    quoted,
    visible,
    weight_files,
)
from nbsize.records.errors import suggestion
from nbsize.records.limits import MAX_SHARDS


def check_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: {_why_missing(path)}")


def read_path(path: Path) -> FileContents:
    check_exists(path)
    contents = _read_folder(path) if path.is_dir() else _read_file_or_index(path)
    if not (contents.weights or contents.optimizer or contents.other):
        raise unreadable(path, "it holds no tensors.")
    separate_averages(contents)
    shard = SHARD_NAME.fullmatch(path.name)
    if shard and int(shard["count"]) > 1 and contents.files == [path]:
        contents.assumptions.append(
            f"This is one shard of {int(shard['count'])}. For the whole model, pass its folder."
        )
    return contents


def _why_missing(path: Path) -> str:
    if path.is_symlink():
        return f"it is a link to {os.readlink(path)}, which does not exist."
    beside = os.listdir(path.parent) if path.parent.is_dir() else []
    return f"there is no such file or folder.{suggestion(path.name, beside)}{hub.hint(str(path))}"


def _read_file_or_index(path: Path) -> FileContents:
    return _read_index(path) if is_json(head_of(path)) else read_file(path)


def _read_folder(given: Path) -> FileContents:
    folder = manifests.hub_snapshot(given) or given
    contents = FileContents()
    for branch, path in (manifests.listed_parts(folder) or {"": folder}).items():
        part = _read_model(path)
        if branch:
            for entry in part.weights + part.other:
                entry.key = f"{branch}.{entry.key}"
        contents.extend(part)
    for path in manifests.optimizers(folder):
        part = _read_model(path)
        # An optimizer with a layout of its own reads as weights.
        contents.optimizer += part.optimizer + flattened_states(part.weights)
        contents.other += part.other
        contents.files += part.files
    name = os.path.basename(os.path.abspath(given))
    where = f"the folder {name}" if folder == given else f"the snapshot {folder.name}"
    note = f"Of {where}, read {_names(contents.files, folder)}."
    if skipped := list(_skipped(folder, set(contents.files))):
        note += f" Skipped {_names(skipped, folder)}."
    contents.assumptions.insert(0, note)
    return contents


def _read_model(path: Path) -> FileContents:
    """A file, or the one model among a folder's own files."""
    if path.is_dir():
        files = weight_files(path)
        if not files:
            raise unreadable(path, no_weights(path))
        if len(files) > 1:
            names = quoted(file.name for file in files)
            raise unreadable(path, f"the folder has {len(files)} checkpoints. Pass one: {names}.")
        (path,) = files
    check_exists(path)
    # A split GGUF finds its own parts.
    if SHARD_NAME.fullmatch(path.name) and not head_of(path).startswith(gguf.MAGIC):
        return _read_numbered(path)
    return _read_file_or_index(path)


def _skipped(folder: Path, read: set[Path]) -> Iterator[Path]:
    """What may hold weights and was not read. A folder of which nothing was read is one item."""
    for path in visible(folder):
        if path.is_dir() and any(path in file.parents for file in read):
            yield from _skipped(path, read)
        elif path not in read and looks_like_weights(path):
            yield path


def _names(paths: list[Path], folder: Path) -> str:
    """A set of shards is one name, with a star for the number."""
    names = []
    for path in paths:
        name = SHARD_NAME.sub(r"\g<stem>*\g<rest>", path.name)
        if path.suffix == DATA_SUFFIX:
            name = f"*{DATA_SUFFIX}"
        names.append(path.with_name(name).relative_to(folder).as_posix() + "/" * path.is_dir())
    return quoted(dict.fromkeys(names))


def _read_index(path: Path) -> FileContents:
    weight_map = _weight_map(path)
    contents = _read_shards(path, path.parent, sorted(set(weight_map.values())))
    found = {entry.key for entry in contents.weights + contents.other}
    found |= {entry.key for state in contents.optimizer for entry in state.entries}
    for key, shard in weight_map.items():
        if key not in found:
            raise unreadable(path, f"it lists {key!r} in {shard}, which has no such tensor.")
    contents.files.insert(0, path)
    return contents


def _read_numbered(shard: Path) -> FileContents:
    """All the shards that are numbered like this one, in a folder without an index."""
    name = SHARD_NAME.fullmatch(shard.name)
    assert name is not None
    first = min(int(name["number"]), 1)
    # Where shards count from 0, the number after "of" is either the last one's or their count.
    names = shard_names(shard, first)
    if first == 0 and not os.path.lexists(shard.parent / names[-1]):
        names.pop()
    return _read_shards(shard.parent, shard.parent, names)


def _read_shards(whole: Path, folder: Path, names: Iterable[str]) -> FileContents:
    shards = require_shards(whole, folder, names)
    return joined_shards(whole, {shard: read_file(shard) for shard in shards})


def _weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json(path, dict).get("weight_map")
    if not isinstance(weight_map, dict):
        raise unreadable(path, "it is JSON without a weight_map. Pass the model's folder instead.")
    check_names(path, weight_map)
    check_count(path, len(set(map(str, weight_map.values()))), "shards", MAX_SHARDS)
    for key, shard in weight_map.items():
        if not isinstance(shard, str) or not shard:
            raise unreadable(path, f"its weight_map gives no file name for {key!r}.")
    return weight_map

"""The metadata of ``torch.distributed.checkpoint``, a pickle that describes every whole tensor.

The ``.distcp`` files beside it have each rank's chunks, and are only checked for their lengths.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbsize.readers.checkpoint import inert_pickle
from nbsize.readers.checkpoint.file_contents import (
    FileContents,
    FileEntry,
    check_length,
    is_size,
    require_shards,
    unreadable,
)
from nbsize.readers.checkpoint.inert_pickle import as_dict, name_of
from nbsize.readers.checkpoint.pickled_tensors import (
    DescribedTensor,
    TensorReader,
    shape_of,
    whole_entry,
)
from nbsize.readers.checkpoint.sections import separate_optimizer, split
from nbsize.readers.checkpoint.torch_save import as_unreadable
from nbsize.records.inventory import Shape

DATA_SUFFIX = ".distcp"
#: A save without collectives writes one for each rank.
_METADATA_NAME = re.compile(r"(__\d+)?\.metadata")
#: Learning rates and counters are pickled one by one, and take about a kilobyte each.
_NOTABLE_OBJECT_BYTES = 2**16
_WHOLE_TENSORS = (
    "A distributed checkpoint is sized as whole tensors, not as one rank's share. It does not "
    "record which weights are tied, so a tied weight counts twice."
)


@dataclass
class _Item:
    """A tensor, or with no ``entry`` some other object."""

    #: The keys that led to it in the nested dicts that were saved.
    place: tuple[str | int, ...]
    entry: FileEntry | None
    #: By offset, the elements of each chunk. Replicas have the same offset.
    chunks: dict[Shape, int] = field(default_factory=dict)
    stored_bytes: int = 0
    is_compressed: bool = False


def metadata_files(folder: Path) -> list[Path]:
    found = sorted(file for file in folder.iterdir() if _METADATA_NAME.fullmatch(file.name))
    return found[:1] if folder / ".metadata" in found else found


def read_distributed(path: Path) -> FileContents:
    """Given one rank's metadata, it reads that of all ranks."""
    files = metadata_files(path.parent)
    if path not in files:
        files = [path]
    items: dict[str, _Item] = {}
    lengths: dict[str, int] = defaultdict(int)
    for file in files:
        with as_unreadable(file), file.open("rb") as stream:
            _gather(file, inert_pickle.load(stream).state, items, lengths)
    data_files = require_shards(path, path.parent, lengths)
    for file, needed in zip(data_files, lengths.values(), strict=True):
        check_length(file, file.stat().st_size, needed)
    if all(item.entry is None for item in items.values()):
        raise unreadable(path, "it lists no tensors, only objects that were pickled whole.")
    for key, item in items.items():
        _check_whole(path, key, item)
    with as_unreadable(path):
        contents = split(_nested(items), TensorReader(path))
    separate_optimizer(contents)
    contents.files = [*files, *data_files]
    contents.assumptions += [_WHOLE_TENSORS, *_notes_on_objects(items)]
    return contents


def _gather(
    path: Path, metadata: dict[str, Any], items: dict[str, _Item], lengths: dict[str, int]
) -> None:
    """Adds to ``items``, and to the ``lengths`` that the data files must have."""
    places = as_dict(metadata.get("planner_data"))
    for key, value in metadata["state_dict_metadata"].items():
        is_tensor = name_of(value) != "BytesStorageMetadata"
        if key not in items:
            entry = _entry(path, key, value.state) if is_tensor else None
            items[key] = _Item(tuple(places.get(key) or (key,)), entry)
        for chunk in value.state["chunks"] if is_tensor else ():
            offsets, sizes = shape_of(chunk.state["offsets"]), shape_of(chunk.state["sizes"])
            items[key].chunks[offsets] = math.prod(sizes)
    for index, storage in as_dict(metadata["storage_data"]).items():
        name, offset, length = (storage.state[key] for key in ("relative_path", "offset", "length"))
        if not (isinstance(name, str) and is_size(offset) and is_size(length)):
            raise ValueError("a chunk has no place in a file")
        lengths[name] = max(lengths[name], offset + length)
        item = items[index.state["fqn"]]
        item.stored_bytes += length
        item.is_compressed |= bool(storage.state.get("transform_descriptors"))


def _entry(path: Path, key: str, fields: dict[str, Any]) -> FileEntry:
    properties = fields["properties"].state
    dtype = name_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    if not dtype:
        raise ValueError(f"{key!r} has no dtype")
    return whole_entry(key, shape_of(fields["size"]), dtype, (path, key), None)


def _check_whole(path: Path, key: str, item: _Item) -> None:
    if item.entry is None:
        return
    if (saved := sum(item.chunks.values())) < item.entry.elements:
        raise unreadable(
            path,
            f"it has {saved:,} of the {item.entry.elements:,} elements of {key!r}. "
            "A rank's metadata may be missing.",
        )
    if item.stored_bytes < item.entry.nbytes and not item.is_compressed:
        raise unreadable(
            path,
            f"{key!r} is stored in fewer bytes than {item.entry.dtype} takes, as a quantized or "
            "sparse tensor is, and the metadata does not say how. Load the model and size that.",
        )


def _nested(items: dict[str, _Item]) -> dict[Any, Any]:
    """What was given to ``save``, with None for what is no tensor."""
    root: dict[Any, Any] = {}
    for item in items.values():
        *outer, last = item.place
        holder = root
        for word in outer:
            holder = holder.setdefault(word, {})
        if last in holder:
            raise ValueError(f"two items are called {last!r}")
        holder[last] = item.entry and DescribedTensor(item.entry)
    return root


def _notes_on_objects(items: dict[str, _Item]) -> list[str]:
    sizes = [
        item.stored_bytes
        for item in items.values()
        if item.entry is None and item.stored_bytes >= _NOTABLE_OBJECT_BYTES
    ]
    note = f"Pickled objects that are not tensors take {sum(sizes):,} bytes, and are left out."
    return [note] if sizes else []

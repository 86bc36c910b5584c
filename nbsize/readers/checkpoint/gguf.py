"""The header of llama.cpp's GGUF: settings, then a table of tensors.

The gguf package makes several arrays of each word in the vocabulary, which takes it seconds, and
refuses a whole file over one type that is newer than itself.
"""

import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from nbsize.readers.checkpoint.file_contents import (
    SHARD_NAME,
    FileContents,
    FileEntry,
    check_count,
    check_length,
    is_shape,
    joined_shards,
    require_shards,
    shard_names,
    unreadable,
)
from nbsize.readers.sharing import whole_claim
from nbsize.records.inventory import Shape
from nbsize.records.limits import MAX_HEADER_BYTES, MAX_HEADER_VALUES, MAX_NAME_LENGTH, MAX_TENSORS

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MOST_SETTINGS = 100_000
_MOST_DIMENSIONS = 8
_DEEPEST_ARRAY = 8

_STRING, _ARRAY = 8, 9
#: By their codes, the bytes of the other kinds of setting.
_SETTING_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}

#: By its code, a type's name, the weights in one block of it, and the bytes of that block.
#: Code 9, Q8_1, is left to be measured: ggml gives it 36 bytes and the gguf package 40.
_TYPES = {
    0: ("float32", 1, 4),
    1: ("float16", 1, 2),
    2: ("q4_0", 32, 18),
    3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22),
    7: ("q5_1", 32, 24),
    8: ("q8_0", 32, 34),
    10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110),
    12: ("q4_k", 256, 144),
    13: ("q5_k", 256, 176),
    14: ("q6_k", 256, 210),
    15: ("q8_k", 256, 292),
    16: ("iq2_xxs", 256, 66),
    17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98),
    19: ("iq1_s", 256, 50),
    20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110),
    22: ("iq2_s", 256, 82),
    23: ("iq4_xs", 256, 136),
    24: ("int8", 1, 1),
    25: ("int16", 1, 2),
    26: ("int32", 1, 4),
    27: ("int64", 1, 8),
    28: ("float64", 1, 8),
    29: ("iq1_m", 256, 56),
    30: ("bfloat16", 1, 2),
    34: ("tq1_0", 256, 54),
    35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17),
    40: ("nvfp4", 64, 36),
    41: ("q1_0", 128, 18),
    42: ("q2_0", 64, 18),
}
_MEASURED = (
    "nbsize does not know the layout of GGUF type {}, so it counts the room that those tensors "
    "take in the file, which includes any padding."
)


@dataclass(frozen=True, slots=True)
class _Tensor:
    name: str
    shape: Shape
    code: int
    offset: int


def read_gguf(path: Path) -> FileContents:
    """Given any part of a split file, it reads all the parts."""
    contents, settings = _read_part(path)
    count = settings.get("split.count", 0)
    if count <= 1:
        return contents
    name = SHARD_NAME.fullmatch(path.name)
    if name is None or int(name["count"]) != count:
        raise unreadable(
            path,
            f"it is one of {count} parts, and the others are found by a name such as "
            f"model-00001-of-{count:05}.gguf.",
        )
    parts = {}
    for index, file in enumerate(require_shards(path, path.parent, shard_names(path, 1))):
        parts[file], its_settings = _read_part(file)
        if (its_settings.get("split.no"), its_settings.get("split.count")) != (index, count):
            raise unreadable(file, f"its header does not say that it is part {index + 1}.")
    whole = joined_shards(path, parts)
    found = len(whole.weights)
    if found != (listed := settings.get("split.tensors.count", found)):
        raise unreadable(path, f"its parts hold {found:,} tensors, and it lists {listed:,}.")
    whole.assumptions.append(f"The model is split over {count} files, and all were read.")
    return whole


def _read_part(path: Path) -> tuple[FileContents, dict[str, int]]:
    with path.open("rb") as file:
        header = _Header(path, file)
        tensor_count = header.count("tensors", MAX_TENSORS)
        settings = header.settings(header.count("settings", _MOST_SETTINGS))
        tensors = [header.tensor() for _ in range(tensor_count)]
    alignment = settings.get("general.alignment", _DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1:
        raise _damaged(path, f"its alignment is {alignment}")
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise _damaged(path, "two tensors have one name")
    # Converters keep the alphabetical order of safetensors.
    contents = FileContents(ordered=False, files=[path])
    data_start = header.position + -header.position % alignment
    # An empty tensor starts where the next one does.
    tensors.sort(key=lambda tensor: (tensor.offset, math.prod(tensor.shape)))
    following = [tensor.offset for tensor in tensors[1:]]
    for tensor, end in zip(tensors, [*following, header.size - data_start], strict=False):
        room = end - tensor.offset
        entry = _entry(path, tensor, room)
        check_length(path, header.size, data_start + tensor.offset + entry.nbytes)
        if entry.nbytes > room:
            raise _damaged(path, "two tensors overlap")
        if tensor is not tensors[-1] and room >= entry.nbytes + alignment:
            # Forks of llama.cpp give some codes other meanings.
            raise _damaged(path, f"{tensor.name!r} takes more room than {entry.dtype} needs")
        if tensor.code not in _TYPES:
            contents.assumptions.append(_MEASURED.format(tensor.code))
        contents.weights.append(entry)
    return contents, settings


def _entry(path: Path, tensor: _Tensor, room: int) -> FileEntry:
    if tensor.code in _TYPES:
        dtype, block, block_bytes = _TYPES[tensor.code]
        if (tensor.shape or (1,))[-1] % block:
            raise _damaged(path, f"the rows of {tensor.name!r} are not whole blocks of {dtype}")
        nbytes, in_blocks = math.prod(tensor.shape) // block * block_bytes, block > 1
    else:
        dtype, nbytes, in_blocks = f"ggml_type_{tensor.code}", max(room, 1), True
    entry = FileEntry(tensor.name, tensor.shape, dtype, whole_claim((path, tensor.name), nbytes))
    if in_blocks:
        entry.known_as = "blocks"
    elif dtype in ("int16", "int32") or tensor.name.startswith(("rope_freqs", "rope_factors")):
        # Nearly every tensor is called "weight" here, and packed ones have types of their own.
        entry.known_as = "buffer"
    return entry


def _damaged(path: Path, cause: str) -> ValueError:
    return unreadable(path, f"its GGUF header is damaged: {cause}.")


class _Header:
    """Reads one field after another.

    Each length is checked against the size of the file. A file of many gigabytes is long enough
    for nearly any damaged count, so each count has a limit too.
    """

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self.size, self.position = path.stat().st_size, 0
        self._counts: Counter[str] = Counter()
        if self._take(len(MAGIC)) != MAGIC:
            raise unreadable(path, "it is not GGUF.")
        field = self._take(4)
        self._order: Literal["little", "big"] = "little" if field[0] else "big"
        if (version := int.from_bytes(field, self._order)) not in _VERSIONS:
            raise unreadable(path, f"it is GGUF version {version}, and nbsize reads 2 and 3.")

    def count(self, what: str, most: int) -> int:
        """Reads a count of items that each take eight bytes or more."""
        count = self._number(8)
        self._require(8 * count)
        self._add(count, what, most)
        return count

    def settings(self, count: int) -> dict[str, int]:
        """The settings that are numbers, each read as an unsigned integer."""
        settings = {}
        for _ in range(count):
            key, code = self._name(), self._number(4)
            if code in _SETTING_BYTES:
                settings[key] = self._number(_SETTING_BYTES[code])
            else:
                self._skip_setting(code, 0)
        return settings

    def tensor(self) -> _Tensor:
        name, dimensions = self._name(), self._number(4)
        if dimensions > _MOST_DIMENSIONS:
            raise _damaged(self._path, f"{name!r} has {dimensions:,} dimensions")
        # ggml lists the innermost dimension first.
        shape = tuple(reversed([self._number(8) for _ in range(dimensions)]))
        if not is_shape(shape):
            raise _damaged(self._path, f"{name!r} has an impossible shape")
        return _Tensor(name, shape, self._number(4), self._number(8))

    def _skip_setting(self, code: int, depth: int) -> None:
        if code == _STRING:
            self._skip(self._number(8))
        elif code != _ARRAY or depth > _DEEPEST_ARRAY:
            raise _damaged(self._path, f"a setting is of the kind {code}")
        elif (inner := self._number(4)) in _SETTING_BYTES:
            self._skip(self._number(8) * _SETTING_BYTES[inner])
        elif inner == _STRING:
            self._skip_strings(self.count("strings in its header", MAX_HEADER_VALUES))
        else:
            for _ in range(self.count("nested arrays", _MOST_SETTINGS)):
                self._skip_setting(inner, depth + 1)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary has up to a million, so this loop calls as little as it can."""
        read, seek, order = self._file.read, self._file.seek, self._order
        for _ in range(count):
            length = int.from_bytes(read(8), order)
            if self.position + 8 + length > self.size:
                self._require(8 + length)
            self.position += 8 + length
            if length:
                seek(length, os.SEEK_CUR)

    def _add(self, count: int, what: str, most: int) -> None:
        self._counts[what] += count
        check_count(self._path, self._counts[what], what, most)

    def _name(self) -> str:
        length = self._number(8)
        if not 0 < length <= MAX_NAME_LENGTH:
            raise _damaged(self._path, f"a name has {length:,} bytes")
        self._add(length, "bytes of names", MAX_HEADER_BYTES)
        return self._take(length).decode(errors="replace")

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), self._order)

    def _take(self, count: int) -> bytes:
        self._require(count)
        self.position += count
        return self._file.read(count)

    def _skip(self, count: int) -> None:
        self._require(count)
        self.position = self._file.seek(self.position + count)

    def _require(self, count: int) -> None:
        check_length(self._path, self.size, self.position + count)

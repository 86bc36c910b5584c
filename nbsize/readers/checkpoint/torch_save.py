"""The two containers that ``torch.save`` writes: a zip archive, or before 1.6 a row of pickles."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nbsize.readers.checkpoint import inert_pickle
from nbsize.readers.checkpoint.file_contents import FileContents, check_length, unreadable
from nbsize.readers.checkpoint.pickled_tensors import TensorReader
from nbsize.readers.checkpoint.sections import PickledModule, split
from nbsize.readers.checkpoint.unread_formats import format_by_name, not_read
from nbsize.records.errors import one_line
from nbsize.records.limits import MAX_PICKLE_BYTES

#: A magic number, a version and facts about the machine.
_LEGACY_PREAMBLE_PICKLES = 3
_LEGACY_LENGTH_BYTES = 8
_SEVERAL_ARCHIVES = (
    "it is damaged, or is several archives in a row. If it is part of a distributed checkpoint, "
    "pass its folder."
)


def read_archive(path: Path) -> FileContents:
    try:
        archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        # Recent releases of Python refuse a zip64 index that is not where the file says it is.
        if "zip64" in str(error).lower():
            raise unreadable(path, _SEVERAL_ARCHIVES) from None
        raise unreadable(path, "it is truncated or damaged: its zip index is missing.") from None
    with archive:
        # Of several archives end to end, earlier releases find only the last.
        if min((info.header_offset for info in archive.infolist()), default=0) != 0:
            raise unreadable(path, _SEVERAL_ARCHIVES)
        # Everything lies in one folder, named after the file as it was first saved.
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        pickled = _find_pickle(path, records, archive.namelist())
        if pickled.CRC == 0:
            # torch can be told to write no checksums, and zipfile then has to expect none.
            pickled.CRC = None  # type: ignore[assignment]
        reader = TensorReader(path)
        with as_unreadable(path), archive.open(pickled) as file:
            contents = split(inert_pickle.load(file), reader)
    for key, nbytes in reader.storages.items():
        record = records.get(f"data/{key}")
        if record is None or record.file_size < nbytes:
            raise unreadable(path, f"it is damaged: the data of storage {key} is missing.")
    return contents


def read_legacy(path: Path) -> FileContents:
    reader = TensorReader(path)
    with as_unreadable(path), path.open("rb") as file:
        for _ in range(_LEGACY_PREAMBLE_PICKLES):
            inert_pickle.load(file)
        contents = split(inert_pickle.load(file), reader)
        storage_count = len(inert_pickle.load(file))
        needed = file.tell() + storage_count * _LEGACY_LENGTH_BYTES + sum(reader.storages.values())
    check_length(path, path.stat().st_size, needed)
    return contents


def _find_pickle(
    path: Path, records: dict[str, zipfile.ZipInfo], names: list[str]
) -> zipfile.ZipInfo:
    if "constants.pkl" in records:
        raise unreadable(path, "it is TorchScript. If you trust it, size torch.jit.load(path).")
    if "model.weights.h5" in names:
        raise unreadable(path, "it is a Keras model. Size keras.saving.load_model(path).")
    if "archive_format" in records:
        raise unreadable(path, "it is an exported program. Save the model's state_dict() instead.")
    if "data.pkl" not in records and (name := format_by_name(path)):
        raise unreadable(path, not_read(name))
    if "data.pkl" not in records:
        raise unreadable(path, "it is a zip archive, but not one that torch.save wrote.")
    pickled = records["data.pkl"]
    if pickled.file_size > MAX_PICKLE_BYTES:
        raise unreadable(path, f"its header is oversized, at {pickled.file_size:,} bytes.")
    return pickled


@contextmanager
def as_unreadable(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong in reading a pickle into an error that names the file."""
    try:
        yield
    except PickledModule as module:
        raise unreadable(
            path,
            f"it holds a whole pickled {module}, and loading that runs code. Save "
            "model.state_dict() instead, or if you trust the file, load it with "
            "torch.load(path, weights_only=False) and size the model.",
        ) from None
    # A damaged pickle can put any object anywhere, so nearly any exception can come of it.
    except Exception as error:
        raise unreadable(path, f"it is truncated or damaged ({one_line(error)}).") from error

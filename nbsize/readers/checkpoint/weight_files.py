"""Which of a folder's own files hold weights."""

import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from nbsize.readers.checkpoint.distributed import DATA_SUFFIX, metadata_files
from nbsize.readers.checkpoint.file_contents import SHARD_NAME
from nbsize.readers.checkpoint.formats import head_of, reader_for
from nbsize.readers.checkpoint.unread_formats import format_by_name
from nbsize.records.schema import abridged

#: A model's folder often has its weights twice. This is the order that Hugging Face loads by.
_USUAL_NAMES = tuple(
    name + index
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for index in ("", ".index.json")
)
#: Files that were meant as checkpoints, so that an empty one or a pointer gets its own error.
_SUFFIXES = (".safetensors", ".gguf", ".ckpt", ".pt", ".pth")
_INDEX_NAME = re.compile(r".*\.index(\.\w+)?\.json")
#: What the Trainer and accelerate save beside the weights.
OPTIMIZER_NAME = re.compile(r"optimizer(_\d+)?(\.pt|\.bin)?")
_BOOKKEEPING_NAME = re.compile(
    r"(scheduler|scaler|sampler|rng_state|random_states|training_args|dl_state_dict"
    r"|custom_checkpoint)(_\d+)?\.\w+"
)
_MOST_NAMES_QUOTED = 8


def weight_files(folder: Path) -> list[Path]:
    """A file for each model in a folder: its only one, its index, or its first shard."""
    for name in _USUAL_NAMES:
        if os.path.lexists(folder / name):
            return [folder / name]
    files = [
        file
        for file in visible(folder)
        if not (file.is_dir() or OPTIMIZER_NAME.fullmatch(file.name) or _is_bookkeeping(file))
    ]
    if any(file.suffix == DATA_SUFFIX for file in files) or _has_metadata(folder):
        return metadata_files(folder)[:1]
    found = [file for file in files if _INDEX_NAME.fullmatch(file.name)] or [
        file for file in files if file.name.endswith(_SUFFIXES) or _is_checkpoint(file)
    ]
    models: dict[str, Path] = {}
    for file in sorted(found, key=lambda file: "safetensors" not in file.name):
        models.setdefault(_model_name(file.name), file)
    return sorted(models.values())


def no_weights(folder: Path) -> str:
    """Why ``weight_files`` found nothing, and what to do."""
    paths = visible(folder)
    if any(path.suffix == DATA_SUFFIX for path in paths):
        return (
            "the folder is a distributed checkpoint without its .metadata. That is written last, "
            "and since it is hidden, a copy often leaves it behind."
        )
    cause = "the folder has no safetensors or torch.save file, and no GGUF."
    inner = [path for path in paths if path.is_dir() and looks_like_weights(path)]
    unread = [
        f"{path.relative_to(folder).as_posix()} ({name})"
        for path in chain(paths, *map(visible, inner))
        if (name := format_by_name(path))
    ]
    if unread:
        cause += f" nbsize does not read {quoted(unread)}."
    if others := [f"{path.name}/" for path in inner if not any(map(format_by_name, visible(path)))]:
        cause += f" Try {quoted(others)}."
    if (folder / "config.json").is_file():
        cause += f" For the model that its config describes, pass {folder / 'config.json'}."
    return cause


def quoted(names: Iterable[str]) -> str:
    return abridged(names, _MOST_NAMES_QUOTED)


def visible(folder: Path) -> list[Path]:
    if not os.access(folder, os.R_OK | os.X_OK):
        return []
    return sorted(path for path in folder.iterdir() if not path.name.startswith("."))


def looks_like_weights(path: Path, depth: int = 2) -> bool:
    """By names alone, in any format. A folder does if something in it does, down to ``depth``."""
    if path.is_dir():
        return depth > 0 and any(looks_like_weights(inner, depth - 1) for inner in visible(path))
    is_named_so = path.name.endswith((*_SUFFIXES, ".bin", DATA_SUFFIX)) or format_by_name(path)
    return bool(is_named_so) and not _is_bookkeeping(path)


def _has_metadata(folder: Path) -> bool:
    """Other programs leave things called ``.metadata`` too."""
    return os.access(folder, os.R_OK) and any(map(_is_checkpoint, metadata_files(folder)))


def _model_name(name: str) -> str:
    """The same for all shards of a model, and for both formats of a variant such as fp16."""
    name = SHARD_NAME.sub(r"\g<stem>\g<rest>", name)
    return re.sub(r"^pytorch_(?=model)|\.(safetensors|bin)\b", "", name)


def _is_bookkeeping(file: Path) -> bool:
    return bool(_BOOKKEEPING_NAME.fullmatch(file.name))


def _is_checkpoint(file: Path) -> bool:
    if file.suffix == ".zip" or format_by_name(file):
        return False
    if not file.exists():
        return file.suffix == ".bin"
    return file.is_file() and os.access(file, os.R_OK) and reader_for(head_of(file)) is not None

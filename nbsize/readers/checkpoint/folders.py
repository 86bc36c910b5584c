"""Which files a path stands for."""

import os
from pathlib import Path

from nbsize.libraries import hub
from nbsize.readers.checkpoint.file_contents import FileContents, unreadable
from nbsize.readers.checkpoint.formats import head_of, is_json, read_file, reader_for
from nbsize.readers.checkpoint.shards import SHARD_NAME, read_index, read_numbered
from nbsize.records.errors import suggestion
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
#: Where the Trainer and accelerate save the optimizer, beside the weights.
_OPTIMIZER_NAMES = ("optimizer.pt", "optimizer.bin")
#: Files that were meant as checkpoints, so that an empty one or a pointer gets its own error.
_SUFFIXES = (".safetensors", ".ckpt", ".pt", ".pth", ".index.json")
_NOT_WEIGHTS = (*_OPTIMIZER_NAMES, "scheduler.pt", "rng_state.pth", "training_args.bin")
_MOST_NAMES_QUOTED = 4


def check_exists(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"Cannot read {path}: {_why_missing(path)}")


def read_path(path: Path) -> FileContents:
    check_exists(path)
    contents = _read_folder(path) if path.is_dir() else _read_file_or_index(path)
    if not (contents.weights or contents.optimizer or contents.other):
        raise unreadable(path, "it holds no tensors.")
    if (shard := SHARD_NAME.fullmatch(path.name)) and path.is_file():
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
    return read_index(path) if is_json(head_of(path)) else read_file(path)


def _read_folder(folder: Path) -> FileContents:
    if (folder / "model_index.json").is_file() and (parts := _components(folder)):
        return _read_pipeline(parts)
    files = _weight_files(folder)
    if not files:
        inner = [f"{part.name}/" for part in _components(folder)]
        hint = f" Try {_quoted(inner)}." if inner else ""
        if (folder / "config.json").is_file():
            hint += f" For the model that its config describes, pass {folder / 'config.json'}."
        raise unreadable(folder, f"the folder has no safetensors or torch.save file.{hint}")
    if len(files) > 1:
        names = _quoted([file.name for file in files])
        raise unreadable(folder, f"the folder has {len(files)} checkpoints. Pass one: {names}.")
    (file,) = files
    numbered = SHARD_NAME.fullmatch(file.name)
    contents = read_numbered(file) if numbered else _read_file_or_index(file)
    read = [f"{file.name} and its fellow shards" if numbered else file.name]
    for name in _OPTIMIZER_NAMES:
        if (folder / name).is_file():
            contents.optimizer += read_file(folder / name).optimizer
            read.append(name)
    contents.assumptions.insert(0, f"Of the folder {folder.name or '.'}, read {_quoted(read)}.")
    return contents


def _weight_files(folder: Path) -> list[Path]:
    """A file for each model in a folder: its only one, its index, or its first shard."""
    for name in _USUAL_NAMES:
        if (folder / name).exists():
            return [folder / name]
    files = [
        file
        for file in sorted(folder.iterdir())
        if file.is_file() and not file.name.startswith(".") and file.name not in _NOT_WEIGHTS
    ]
    if indexes := [file for file in files if file.name.endswith(".index.json")]:
        return indexes
    models: dict[str, Path] = {}
    for file in files:
        if file.name.endswith(_SUFFIXES) or _is_checkpoint(file):
            models.setdefault(SHARD_NAME.sub(r"\g<stem>\g<rest>", file.name), file)
    return list(models.values())


def _is_checkpoint(file: Path) -> bool:
    if file.suffix in (".zip", ".npz") or not os.access(file, os.R_OK):
        return False
    return reader_for(head_of(file)) is not None


def _components(folder: Path) -> list[Path]:
    inner = (path for path in sorted(folder.iterdir()) if path.is_dir())
    return [path for path in inner if os.access(path, os.R_OK) and _weight_files(path)]


def _read_pipeline(components: list[Path]) -> FileContents:
    """A diffusers pipeline has a folder for each of its models."""
    contents = FileContents()
    for component in components:
        part = _read_folder(component)
        for entry in part.weights:
            entry.key = f"{component.name}.{entry.key}"
        contents.extend(part)
    return contents


def _quoted(names: list[str]) -> str:
    return abridged(names, _MOST_NAMES_QUOTED)

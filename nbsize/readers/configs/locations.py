"""Where a model's configs are: in a folder, or on the hub. Nothing here imports torch."""

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbsize.libraries import hub
from nbsize.readers.checkpoint.file_contents import read_json
from nbsize.readers.checkpoint.folders import check_exists
from nbsize.readers.checkpoint.formats import head_of, is_json
from nbsize.readers.checkpoint.manifests import PIPELINE, hub_snapshot
from nbsize.readers.snapshot import as_snapshot

ADAPTER, MODEL = "adapter_config.json", "config.json"
#: A folder that has several of these is described by the first.
CONFIG_NAMES = (PIPELINE, ADAPTER, MODEL)
#: A config has one of these: transformers', timm's, diffusers' or PEFT's.
CONFIG_KEYS = frozenset({"model_type", "pretrained_cfg", "_class_name", "peft_type"})
_LARGEST_CONFIG = 20 * 10**6

FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class Location:
    """A folder on this machine, or one in a repository."""

    folder: str
    repository: hub.Repository | None = None

    def name(self, file: str = "") -> str:
        """The path or address of a file, as the user would write it."""
        if self.repository is None:
            return str(Path(self.folder, file))
        return "/".join(filter(None, (self.repository.address, self.folder, file)))

    def inside(self, folder: str) -> "Location":
        return Location(posixpath.join(self.folder, folder), self.repository)

    def read(self, file: str, kind: type = dict) -> Any:
        """A JSON file's content, or None if the file is missing or cannot be fetched."""
        path: Path | None = Path(self.folder, file)
        if self.repository is not None:
            path = self.repository.fetch(posixpath.join(self.folder, file))
        if path is None or not path.is_file():
            return None
        return read_json(path, kind, self.name(file), _LARGEST_CONFIG)

    def read_first(self, *files: str) -> tuple[str, dict[str, Any]]:
        """The name and the content of the first of these that there is."""
        for file in files:
            if (content := self.read(file)) is not None:
                return file, content
        if self.failure:
            raise self.failure
        lacks = f"no {' or '.join(reversed(files))}"
        why = "the hub has no such model, or it has" if self.repository else "it has"
        raise FileNotFoundError(f"Cannot read {self.name()}: {why} {lacks}.")

    @property
    def failure(self) -> Exception | None:
        """Why the hub did not answer, in which case a file that was not found may still exist."""
        return self.repository.failure if self.repository else None


def is_to_be_built(path: FilePath, *, is_traced: bool) -> bool:
    """Whether a path stands for the model that a config describes, and not for a checkpoint."""
    if os.fspath(path).startswith(hub.PREFIX):
        return True
    local = _local(path)
    if os.fspath(path) and local.is_dir():
        return is_traced and any((local / name).is_file() for name in CONFIG_NAMES)
    return local.is_file() and _is_config(local)


def locate(path: FilePath) -> tuple[Location, tuple[str, ...]]:
    """The folder, and the files in it of which the first describes the model."""
    if os.fspath(path).startswith(hub.PREFIX):
        repository, inner = hub.parse_address(os.fspath(path))
        if inner.endswith(".json"):
            return Location(posixpath.dirname(inner), repository), (posixpath.basename(inner),)
        return Location(inner, repository), CONFIG_NAMES
    local = _local(path)
    check_exists(local)
    if not is_to_be_built(path, is_traced=True):
        if as_snapshot(local):
            raise TypeError(
                f"This needs a model to trace, and {path} is a plain pickle. If it is a memory "
                "snapshot, pass it to nbsize.allocations or nbsize.timeline."
            )
        what = f"a folder without a {MODEL}" if local.is_dir() else "a checkpoint"
        raise TypeError(f"This needs a model to trace, or its config, and {path} is {what}.")
    if local.is_dir():
        return Location(str(local)), CONFIG_NAMES
    return Location(str(local.parent)), (local.name,)


def _local(path: FilePath) -> Path:
    """A repository's folder in the hub's cache stands for its snapshot."""
    local = Path(os.path.expanduser(path))
    return hub_snapshot(local) or local


def _is_config(file: Path) -> bool:
    keys: set[str] = set()
    if is_json(head_of(file)):
        with suppress(ValueError):
            keys = set(read_json(file, dict, largest=_LARGEST_CONFIG))
    return "weight_map" not in keys and (file.name in CONFIG_NAMES or bool(CONFIG_KEYS & keys))

"""The models in a folder that has several, as the library that saved it lists them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbsize.readers.checkpoint.file_contents import inside, read_json, unreadable
from nbsize.readers.checkpoint.weight_files import OPTIMIZER_NAME, no_weights, visible, weight_files

#: By the name of its branch, each model's file or folder.
Parts = dict[str, Path]

PIPELINE, MODULES, ROUTER = "model_index.json", "modules.json", "router_config.json"
_WEIGHTLESS_COMPONENT = re.compile(
    r"tokenizer|scheduler|processor|feature_?extractor|guider", re.IGNORECASE
)
_WEIGHTLESS_MODULES = ("Pooling", "Normalize", "Dropout", "SpladePooling", "BoW", "WordWeights")
_WEIGHTED_MODULE = re.compile(r"Transformer|Dense|Embedding|LayerNorm|CNN|LSTM|Encoder|Model")
_ACCELERATE_MODEL = re.compile(
    r"(model|pytorch_model|pytorch_model_fsdp)(_(?P<number>\d{1,4}))?(\.safetensors|\.bin)?"
)


def hub_snapshot(folder: Path) -> Path | None:
    """For a repository's folder in Hugging Face's cache, the revision that ``main`` names."""
    snapshots, main = folder / "snapshots", folder / "refs" / "main"
    if not snapshots.is_dir():
        return None
    if not (folder.resolve().name.startswith("models--") or main.is_file()):
        return None
    if main.is_file():
        revision = main.read_text(errors="replace").strip()
        snapshot = inside(main, snapshots, revision)
        if not revision or not os.path.isdir(snapshot):
            raise _missing(main, f"the snapshot {revision!r}")
        return snapshot
    found = visible(snapshots)
    if len(found) != 1:
        raise unreadable(folder, f"it has {len(found)} snapshots and no main. Pass one of them.")
    return found[0]


def listed_parts(folder: Path) -> Parts:
    """Empty for a folder that lists none."""
    if os.path.lexists(folder / PIPELINE):
        return _pipeline(folder)
    if os.path.lexists(folder / MODULES):
        return _sentence_transformer(folder)
    return _accelerate_state(folder)


def optimizers(folder: Path) -> list[Path]:
    """The optimizer files. Only in accelerate's folders does a number mean another optimizer."""
    is_accelerates = _is_accelerate_state(folder)
    return [
        path
        for path in visible(folder)
        if path.name in ("optimizer.pt", "optimizer.bin")
        or (is_accelerates and OPTIMIZER_NAME.fullmatch(path.name))
    ]


def listed_components(index: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The library and class of each component of a pipeline. An absent one is [null, null]."""
    return {
        name: (entry[0], entry[1])
        for name, entry in index.items()
        if not name.startswith("_") and isinstance(entry, list | tuple) and len(entry) == 2
        if all(isinstance(word, str) for word in entry)
    }


def _pipeline(folder: Path) -> Parts:
    manifest = folder / PIPELINE
    classes = listed_components(read_json(manifest, dict))
    if not classes:
        return {path.name: path for path in visible(folder) if _has_weights(path)}
    parts = {}
    for name, (_, class_name) in classes.items():
        path = inside(manifest, folder, name)
        if _has_weights(path):
            parts[name] = path
        elif _is_weightless(path, class_name):
            continue
        elif not os.path.lexists(path) and _class_name(folder) == class_name:
            # The earliest pipelines have their only model beside the index.
            parts[name] = folder
        else:
            raise _lacks_weights(manifest, name, path)
    return parts


def _is_weightless(component: Path, class_name: str) -> bool:
    """Every model has a config.json. Other components name their settings otherwise."""
    if os.path.lexists(component / "config.json"):
        return False
    if _WEIGHTLESS_COMPONENT.search(f"{component.name} {class_name}"):
        return True
    return os.path.isdir(component) and any(component.glob("*_config.json"))


def _class_name(folder: Path) -> object:
    config = folder / "config.json"
    return read_json(config, dict).get("_class_name") if config.is_file() else None


def _sentence_transformer(folder: Path) -> Parts:
    manifest = folder / MODULES
    parts: Parts = {}
    for position, module in enumerate(read_json(manifest, list)):
        if not (isinstance(module, dict) and isinstance(module.get("path"), str)):
            raise unreadable(manifest, f"its module {position} has no path.")
        name, path = str(module.get("name", position)), inside(manifest, folder, module["path"])
        if name in parts:
            raise unreadable(manifest, f"two of its modules are called {name!r}.")
        if os.path.isfile(path / ROUTER):
            parts |= _routes(name, path / ROUTER)
        elif str(module.get("type")).endswith(".Asym"):
            # The router's earlier name.
            parts |= _routes(name, path / "config.json")
        elif _module_has_weights(manifest, path, module.get("type")):
            parts[name] = path
    # Most have one module with weights, which then needs no branch.
    return {"": parts.popitem()[1]} if len(parts) == 1 else parts


def _routes(name: str, manifest: Path) -> Parts:
    """A router has modules of its own, such as one for queries and one for documents."""
    folder = manifest.parent
    types = read_json(manifest, dict).get("types")
    if not isinstance(types, dict):
        raise unreadable(manifest, "it lists no types.")
    return {
        f"{name}.{route}": inside(manifest, folder, route)
        for route, kind in types.items()
        if _module_has_weights(manifest, inside(manifest, folder, route), kind)
    }


def _module_has_weights(manifest: Path, path: Path, kind: Any) -> bool:
    """Raises if a module of this class should have weights, but has none."""
    class_name = str(kind).rpartition(".")[2]
    # Git keeps no empty folder, so that of a module without settings is usually missing.
    if class_name in _WEIGHTLESS_MODULES:
        return False
    if _has_weights(path):
        return True
    if _WEIGHTED_MODULE.search(class_name) or not os.path.isdir(path):
        raise _lacks_weights(manifest, path.name if path != manifest.parent else class_name, path)
    return False


def _is_accelerate_state(folder: Path) -> bool:
    """``save_state`` writes no list, but numbers its models and optimizers."""
    return any(folder.glob("random_states_*.pkl")) or (folder / "pytorch_model_fsdp_0").is_dir()


def _accelerate_state(folder: Path) -> Parts:
    if not _is_accelerate_state(folder):
        return {}
    models: dict[int, Path] = {}
    for path in visible(folder):
        if name := _ACCELERATE_MODEL.fullmatch(path.name):
            models.setdefault(int(name["number"] or 0), path)
    for number in range(len(models)):
        if number not in models:
            raise _missing(folder, f"model {number} of accelerate's {max(models) + 1}")
    if len(models) == 1:
        return {"": models[0]}
    return {f"model_{number}": models[number] for number in sorted(models)}


def _has_weights(path: Path) -> bool:
    return os.path.isdir(path) and bool(weight_files(path))


def _lacks_weights(manifest: Path, name: str, path: Path) -> FileNotFoundError:
    cause = no_weights(path) if os.path.isdir(path) else "its folder is missing."
    return FileNotFoundError(f"Cannot read {manifest}: it lists {name!r}, and {cause}")


def _missing(whole: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(f"Cannot read {whole}: {what} is missing.")

"""Sorts a checkpoint's tensors into weights, optimizer state and the rest."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import Any

from nbsize.readers.checkpoint.file_contents import FileContents, FileEntry, OptimizerState
from nbsize.readers.checkpoint.inert_pickle import Inert, as_dict, members, name_of
from nbsize.readers.checkpoint.pickled_tensors import TensorReader, is_tensor, joined, walk
from nbsize.records.inventory import Shape
from nbsize.records.limits import MAX_NESTING
from nbsize.records.schema import abridged

#: Keys that mean a state dict at any depth. Inside one, "model" may just be a layer's name.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model_state")
#: Where training scripts put the model's state dict, likeliest first.
_USUAL_KEYS = (
    *_STATE_DICT_KEYS,
    "model",
    "module",
    "net",
    "network",
    "weights",
    "params",
)
_OPTIMIZER_KEY = re.compile(r"(^|_)(opt|optim|optimi[sz]ers?)(_|$|[GD]$)", re.IGNORECASE)
_BOOKKEEPING_KEY = re.compile(r"(^|_)(rng|random|scheduler|scaler)(_|$)", re.IGNORECASE)
_MOST_KEYS_QUOTED = 5

_OPTIMIZER_WORDS = frozenset({"optimizer", "exp_avg", "exp_avg_sq", "momentum_buffer"})
_STATE_KEY = re.compile(r"(?P<prefix>(?:.*?\.)??state\.(?P<parameter>.+))\.[^.]+")
_AVERAGE_WORD = re.compile(r"(^|_)(?i:ema|swa|averaged|shadow)(_|$|[A-Z])")
#: An average may leave out frozen weights, but it covers at least this much of what it copies.
_LEAST_COPIED = 0.5


class PickledModule(Exception):
    """The file holds a module where its state dict should be. The argument is its class name."""


def split(saved: object, reader: TensorReader) -> FileContents:
    contents = FileContents()
    if _is_optimizer(saved):
        contents.optimizer = _optimizer_states(saved, "", reader)
    else:
        _split(saved, "", reader, contents)
    loose = reader.loose_entries(saved)
    if contents.weights or contents.optimizer:
        contents.other += loose
    else:
        contents.weights = loose
    contents.assumptions += reader.notes
    if contents.other:
        keys = list(dict.fromkeys(entry.key.partition(".")[0] for entry in contents.other))
        quoted = abridged(map(repr, keys), _MOST_KEYS_QUOTED)
        contents.assumptions.append(
            f"The tensors under {quoted} count as other_bytes, not as weights."
        )
    return contents


def _split(
    saved: object, path: str, reader: TensorReader, contents: FileContents, branch: str = ""
) -> None:
    """The keys of the weights start with ``branch``, where there are several models."""
    items = as_dict(saved)
    if _is_state_dict(saved):
        _add_weights(saved, branch, reader, contents)
        return
    chosen = next((key for key in _USUAL_KEYS if _holds_weights(items.get(key))), None)
    if chosen is not None and not _wraps_state_dict(items[chosen]):
        contents.assumptions.append(f"The weights are those under {joined(path, chosen)!r}.")
    # torchtitan puts the model's keys at the top, beside the optimizer.
    is_flat = chosen is None and _has_paths(saved)
    models = {}
    for name, value in members(saved):
        key = joined(path, name)
        word = joined("", name)
        is_bookkeeping = bool(_BOOKKEEPING_KEY.search(word))
        if name == chosen and _wraps_state_dict(value):
            _split(value, key, reader, contents, branch)
        elif name == chosen:
            _add_weights(value, branch, reader, contents)
        elif is_flat and ("." in word or (is_tensor(value) and not is_bookkeeping)):
            models[name] = value
        elif _is_optimizer(value) or _OPTIMIZER_KEY.search(word):
            contents.optimizer += _optimizer_states(value, key, reader)
        elif chosen is not None or is_bookkeeping or is_flat or _is_scalar(value, reader):
            contents.other += reader.entries(value, key)
        elif is_tensor(value) or _is_module(value) or _holds_weights(value):
            models[name] = value
    # Several models side by side, such as a generator and a discriminator.
    for name, value in models.items():
        if _has_optimizer(value):
            # A checkpoint within the checkpoint, as a Stateful object makes.
            inner = joined(branch, name) if len(models) > 1 else branch
            _split(value, joined(path, name), reader, contents, inner)
        else:
            _add_weights(value, joined(branch, name), reader, contents)


def _has_optimizer(value: object) -> bool:
    return any(
        _is_optimizer(item) or (_is_optimizer_key(name) and _holds_weights(item))
        for name, item in as_dict(value).items()
    )


def _is_optimizer_key(name: object) -> bool:
    return isinstance(name, str) and "." not in name and bool(_OPTIMIZER_KEY.search(name))


def _add_weights(value: object, key: str, reader: TensorReader, contents: FileContents) -> None:
    for _, module in walk(value, key, _is_module):
        raise PickledModule(name_of(module))
    contents.weights += reader.entries(value, key)


def _is_state_dict(value: object) -> bool:
    """Whether all that is in it is weights, as in what ``state_dict()`` returns."""
    if is_tensor(value) or _is_module(value):
        return True
    items = as_dict(value)
    if any(_holds_weights(items.get(key)) for key in _USUAL_KEYS):
        return False
    if _has_paths(value) or (isinstance(value, Inert) and "_metadata" in as_dict(value.state)):
        return not _has_optimizer(value)
    return all(is_tensor(member) for _, member in members(value))


def _has_paths(value: object) -> bool:
    return any(isinstance(k, str) and "." in k and is_tensor(v) for k, v in as_dict(value).items())


def _wraps_state_dict(value: object) -> bool:
    items = as_dict(value)
    return any(_holds_weights(items.get(key)) for key in _STATE_DICT_KEYS)


def _holds_weights(value: object) -> bool:
    return not is_tensor(value) and next(walk(value, ""), None) is not None


def _is_scalar(value: object, reader: TensorReader) -> bool:
    return is_tensor(value) and all(not entry.shape for entry in reader.entries(value, ""))


def _is_module(value: object) -> bool:
    return isinstance(value, Inert) and {"_parameters", "_modules"} <= as_dict(value.state).keys()


def _is_optimizer(value: object) -> bool:
    return {"state", "param_groups"} <= _optimizer_fields(value).keys()


def _optimizer_fields(value: object) -> dict[Any, Any]:
    """Of an optimizer's state dict, or of one that was pickled whole."""
    return as_dict(value) or (as_dict(value.state) if isinstance(value, Inert) else {})


def _optimizer_states(value: object, key: str, reader: TensorReader) -> list[OptimizerState]:
    states, unsorted = [], []
    for path, found in walk(value, key, lambda item: _is_optimizer(item) or is_tensor(item)):
        if is_tensor(found):
            unsorted += reader.entries(found, path)
            continue
        fields = dict(_optimizer_fields(found))
        names = _parameter_names(fields.pop("param_groups"))
        for position, (index, state) in enumerate(members(fields.pop("state"))):
            prefix = joined(joined(path, "state"), position if is_tensor(index) else index)
            name = index if isinstance(index, str) else names.get(index)
            states.append(OptimizerState(reader.entries(state, prefix), prefix, name))
        states.append(OptimizerState(reader.entries(fields, path)))
    return [state for state in states + flattened_states(unsorted) if state.entries]


def _parameter_names(groups: object) -> dict[Any, str]:
    """An optimizer that was built from ``named_parameters()`` saves the names."""
    return {
        index: name
        for _, group in members(groups)
        for index, name in zip(
            as_dict(group).get("params") or (),
            as_dict(group).get("param_names") or (),
            strict=False,
        )
    }


# In a flat file, only the keys and shapes tell optimizer state and averages from weights.


def separate_optimizer(contents: FileContents) -> None:
    entries = contents.weights
    contents.weights = [entry for entry in entries if not _is_optimizer_state(entry)]
    contents.optimizer += flattened_states(list(filter(_is_optimizer_state, entries)))


def _is_optimizer_state(entry: FileEntry) -> bool:
    return not _OPTIMIZER_WORDS.isdisjoint(entry.key.split("."))


def flattened_states(entries: list[FileEntry]) -> list[OptimizerState]:
    """Groups keys such as ``optimizer.state.fc.weight.exp_avg`` by their parameter."""
    states: dict[str | None, OptimizerState] = {}
    for entry in entries:
        key = _STATE_KEY.fullmatch(entry.key)
        prefix, parameter = key.group("prefix", "parameter") if key else (None, None)
        states.setdefault(prefix, OptimizerState([], prefix, parameter)).entries.append(entry)
    return list(states.values())


def separate_averages(contents: FileContents) -> None:
    """A branch is an average if it is named like one and has the shapes of what is beside it.

    The name alone would not do, since EMA is also a kind of attention.
    """
    depths = {
        depth
        for entry in contents.weights
        for depth, word in enumerate(entry.key.split(".")[:-1][:MAX_NESTING])
        if _AVERAGE_WORD.search(word)
    }
    names: list[str] = []
    for depth in sorted(depths):
        copies = _copies_at(depth, contents.weights)
        moved = {id(entry): entry for entries in copies.values() for entry in entries}
        contents.weights = [entry for entry in contents.weights if id(entry) not in moved]
        contents.other += moved.values()
        names += copies
    if names:
        contents.assumptions.append(
            f"The tensors under {abridged(map(repr, names), _MOST_KEYS_QUOTED)} look like an "
            "averaged copy of the weights (EMA or SWA), so they count as other_bytes."
        )


def _copies_at(depth: int, entries: list[FileEntry]) -> dict[str, list[FileEntry]]:
    """The branches at this depth of the keys that are averaged copies, by name."""
    families: dict[tuple[str, ...], dict[str, list[FileEntry]]] = defaultdict(dict)
    for entry in entries:
        if len(words := entry.key.split(".")) > depth:
            families[tuple(words[:depth])].setdefault(words[depth], []).append(entry)
    copies = {}
    for parent, branches in families.items():
        suspects = {word: found for word, found in branches.items() if _AVERAGE_WORD.search(word)}
        siblings = [found for word, found in branches.items() if word not in suspects]
        originals = [*map(_elements_by_shape, siblings), _elements_by_shape(chain(*siblings))]
        for word, found in suspects.items():
            if _is_copy(_elements_by_shape(found), originals):
                copies[".".join((*parent, word))] = found
    return copies


def _elements_by_shape(entries: Iterable[FileEntry]) -> Counter[Shape]:
    """Scalars are left out, since an average keeps its decay and a count of updates too."""
    elements: Counter[Shape] = Counter()
    for entry in entries:
        if entry.elements > 1:
            elements[entry.shape] += entry.elements
    return elements


def _is_copy(copied: Counter[Shape], originals: list[Counter[Shape]]) -> bool:
    return bool(copied) and any(
        copied.total() >= _LEAST_COPIED * original.total() and copied <= original
        for original in originals
    )

"""Builds the tree of layers that a checkpoint's keys imply."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from nbsize.readers.checkpoint.file_contents import FileContents, FileEntry, OptimizerState
from nbsize.readers.checkpoint.roles import Interpretation, read_roles
from nbsize.readers.sharing import share_out
from nbsize.records.inventory import Inventory, LayerRecord, Packing, Role, Shape, TensorRecord
from nbsize.records.limits import MAX_LAYERS, MAX_NESTING
from nbsize.records.schema import INPUT, LOSS, ROOT
from nbsize.records.tensor_names import main_tensor

ROLES_ASSUMED = (
    "A checkpoint does not say which tensors are parameters and which are buffers. nbsize counts "
    "integers, masks and running statistics as buffers, and other tensors as parameters."
)
WIDTH_ASSUMED = "For quantized layers, bits is the number of bits per weight as stored."
_BLOCK_WIDTH = "GGUF keeps scales among the weights, so bits includes them and scale_bytes is <NA>."
_PLACEHOLDERS = (
    "{:,} of the {:,} weights are empty. ZeRO-3 and FSDP save empty weights when the values are "
    "in other files. If that is the case here, these totals are too low."
)
OWNER_UNKNOWN = "Optimizer state that cannot be matched to a layer is on the (model) row."
_NOT_RECORDED = "A checkpoint records no layer types, trainable flags or activations."
_PACKED_REASON = "The file does not say how many weights are packed into {}."
#: What lies below these is the inside of a quantized layer's weights.
_TORCH_AO_PACKS = ("_packed_params", "_all_weight_values")

#: A layer's name, split at the dots. The root's is empty.
Words = tuple[str, ...]
#: A layer's children, by the last word of their names.
_Tree = dict[str, "_Tree"]
_Owners = list[tuple[OptimizerState, TensorRecord]]


@dataclass(slots=True)
class _ModelTensor:
    """One of the model's parameters or buffers."""

    record: TensorRecord
    entry: FileEntry
    meaning: Interpretation


def build_inventory(contents: FileContents) -> Inventory:
    entries = _by_layer(contents.weights)
    layers = {path: _layer(path) for path in _in_order(_tree(entries), (), contents.ordered)}
    tensors = {path: _read_layer(layer, entries[path]) for path, layer in layers.items()}
    weights = [tensor for of_layer in tensors.values() for tensor in of_layer]
    states = [
        (_on_root(entry, "optimizer"), entry)
        for state in contents.optimizer
        for entry in state.entries
    ]
    other = [(_on_root(entry, "attribute"), entry) for entry in contents.other]
    # Shared memory goes to the first record that claims it, so the weights come first.
    stored = [*((tensor.record, tensor.entry) for tensor in weights), *states, *other]
    share_out([(record, entry.claim) for record, entry in stored])
    for path, layer in layers.items():
        layer.packing = _packing(tensors[path])

    inventory = Inventory(list(layers.values()), list(contents.assumptions))
    _add_notes(inventory, weights)
    owners = _owners(contents.optimizer, weights)
    if len(owners) < len(contents.optimizer):
        inventory.assumptions.append(OWNER_UNKNOWN)
    _move_states(owners, {id(entry): record for record, entry in states})
    by_name = {layer.name: layer for layer in inventory.layers}
    for record, _ in stored:
        by_name[record.layer].tensors.append(record)
    return inventory


def _add_notes(inventory: Inventory, weights: list[_ModelTensor]) -> None:
    if weights:
        inventory.assumptions.append(ROLES_ASSUMED)
    if any(tensor.entry.known_as == "blocks" for tensor in weights):
        inventory.assumptions.append(_BLOCK_WIDTH)
    elif any(layer.packing for layer in inventory.layers):
        inventory.assumptions.append(WIDTH_ASSUMED)
    plain = [tensor.entry for tensor in weights if tensor.meaning.kind == "plain"]
    if empty := sum(entry.shape == (0,) and entry.key.endswith("weight") for entry in plain):
        inventory.assumptions.append(_PLACEHOLDERS.format(empty, len(plain)))
    inventory.reasons["checkpoint"] = _NOT_RECORDED
    uncounted = [tensor.record.path for tensor in weights if tensor.record.params is None]
    if uncounted:
        more = f" and {len(uncounted) - 1:,} more" if len(uncounted) > 1 else ""
        inventory.reasons["params"] = _PACKED_REASON.format(uncounted[0] + more)


def _by_layer(entries: list[FileEntry]) -> dict[Words, dict[str, FileEntry]]:
    keys = {entry.key for entry in entries}
    by_layer: dict[Words, dict[str, FileEntry]] = defaultdict(dict)
    for entry in entries:
        words = entry.key.split(".")
        depth = _layer_depth(words, keys)
        tensors = by_layer[tuple(words[:depth])]
        name = ".".join(words[depth:]) + entry.part
        while name in tensors:
            # Nested dicts can spell one key in two ways.
            name += "'"
        tensors[name] = entry
    return by_layer


def _layer_depth(words: list[str], keys: Container[str]) -> int:
    """How many of a key's words name its layer.

    Usually all but the last. A quantized weight can have keys below it, though, and
    ``fc.weight.absmax`` belongs to the layer ``fc``.
    """
    # A layer must not take the name of one of the frame's own rows.
    if words[0] in (ROOT, INPUT, LOSS):
        return 0
    for depth, word in enumerate(words[: min(len(words) - 1, MAX_NESTING)]):
        is_inside_weight = word == "weight" and words[depth + 1].startswith("_")
        if not word or word in _TORCH_AO_PACKS or is_inside_weight:
            return depth
        if ".".join(words[: depth + 1]) in keys:
            return depth
    return min(len(words) - 1, MAX_NESTING)


def _tree(paths: Iterable[Words]) -> _Tree:
    """A deep key implies a layer for each of its words."""
    root: _Tree = {}
    layers = 0
    for path in paths:
        children = root
        for word in path:
            layers += word not in children
            children = children.setdefault(word, {})
        if layers > MAX_LAYERS:
            raise ValueError(f"The checkpoint's keys name more than {MAX_LAYERS:,} layers.")
    return root


def _in_order(children: _Tree, path: Words, ordered: bool) -> Iterator[Words]:
    """Each layer before its subtree. Siblings keep the file's order, if it has one."""
    yield path
    for word in children if ordered else sorted(children, key=_natural):
        yield from _in_order(children[word], (*path, word), ordered)


def _natural(word: str) -> list[str | tuple[int, str]]:
    """Sorts 2 before 10."""
    # The runs of digits land at the odd positions.
    pieces = re.split(r"([0-9]+)", word)
    return [(len(piece), piece) if n % 2 else piece for n, piece in enumerate(pieces)]


def _layer(path: Words) -> LayerRecord:
    parent = (".".join(path[:-1]) or ROOT) if path else None
    return LayerRecord(".".join(path) or ROOT, None, parent, len(path))


def _read_layer(layer: LayerRecord, entries: dict[str, FileEntry]) -> list[_ModelTensor]:
    """The layer's tensors. It also sets the layer's weight and bias shapes."""
    tensors = []
    meanings = read_roles(entries)
    for name, meaning in meanings.items():
        role: Role = "parameter" if meaning.is_parameter else "buffer"
        record = _record(layer.name, name, role, entries[name])
        if meaning.is_parameter:
            record.params, record.trainable_params = meaning.params, None
        tensors.append(_ModelTensor(record, entries[name], meaning))
    shapes = {name: meaning.shape for name, meaning in meanings.items() if meaning.is_parameter}
    quantized = [name for name, meaning in meanings.items() if meaning.kind == "quantized"]
    weight = quantized[0] if quantized else main_tensor("weight", shapes)
    if weight is not None:
        layer.weight_shape = shapes[weight]
    if (bias := main_tensor("bias", shapes)) is not None:
        layer.bias_shape = shapes[bias]
    return tensors


def _record(layer: str, name: str, role: Role, entry: FileEntry) -> TensorRecord:
    """Its bytes are left for ``share_out`` to fill in."""
    return TensorRecord(layer, name, role, entry.shape, entry.dtype, entry.device, nbytes=0)


def _on_root(entry: FileEntry, role: Role) -> TensorRecord:
    return _record(ROOT, entry.key + entry.part, role, entry)


def _packing(tensors: list[_ModelTensor]) -> Packing | None:
    quantized = [tensor for tensor in tensors if tensor.meaning.kind == "quantized"]
    if not quantized:
        return None
    largest = max(quantized, key=lambda tensor: tensor.entry.nbytes)
    params = largest.meaning.params
    bits = 8 * largest.entry.nbytes / params if params else None
    if largest.entry.known_as == "blocks":
        return Packing(bits, _owned_bytes(tensors), None)
    scales = [tensor for tensor in tensors if tensor.meaning.kind == "scale"]
    return Packing(bits and round(bits, 2), _owned_bytes(tensors), _owned_bytes(scales))


def _owned_bytes(tensors: list[_ModelTensor]) -> int:
    return sum(tensor.record.nbytes or 0 for tensor in tensors)


def _move_states(owners: _Owners, records: dict[int, TensorRecord]) -> None:
    """From the root to their parameters' layers. ``records`` is by the ``id`` of each entry."""
    for state, owner in owners:
        for entry in state.entries:
            record = records[id(entry)]
            record.layer = owner.layer
            record.name = owner.name + record.name.removeprefix(state.prefix or "")


def _owners(states: list[OptimizerState], weights: list[_ModelTensor]) -> _Owners:
    """The optimizer states whose parameter can be found, each with that parameter.

    A file usually numbers the states in the optimizer's own order, so unless it has names they are
    matched by shape. If a shape has as many states as parameters, and the states have one size,
    their order makes no difference to any figure.
    """
    owners: _Owners = []
    parameters = {item.entry.key: item.record for item in weights if item.meaning.is_parameter}
    unclaimed = {key: item for key, item in parameters.items() if item.shared_with is None}
    by_shape: dict[Shape, list[OptimizerState]] = defaultdict(list)
    for state in states:
        shapes = {entry.logical_shape or entry.shape for entry in state.entries}
        if len(shapes) > 1:
            # A step counter is a scalar, whatever the shape of its parameter.
            shapes.discard(())
        if state.parameter is not None and state.parameter in parameters:
            unclaimed.pop(state.parameter, None)
            owners.append((state, parameters[state.parameter]))
        elif state.prefix is not None and len(shapes) == 1:
            by_shape[shapes.pop()].append(state)
    candidates = defaultdict(list)
    for parameter in unclaimed.values():
        candidates[parameter.shape].append(parameter)
    for shape, group in by_shape.items():
        sizes = {sum(entry.nbytes for entry in state.entries) for state in group}
        if len(group) == len(candidates[shape]) and len(sizes) == 1:
            owners += zip(group, candidates[shape], strict=True)
    return owners

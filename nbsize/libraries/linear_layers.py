"""A model's linear layers, and those among them that cannot be swapped for another kind.

Some layers are never called: their parent takes their ``weight`` and multiplies by it itself. A
packed weight would break such a parent, and an adapter would be passed by. They are found in the
parent's bytecode, so that the answer needs no input and is the same in every mode.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterator

from torch import nn

from nbsize.introspect import torch_internals
from nbsize.introspect.ancestry import descends_from

#: Attributes that are looked up one after another, starting from ``self``.
_Chain = tuple[str, ...]

#: What may be asked of a packed weight as well.
_HARMLESS = frozenset({"device", "dtype", "is_cuda", "is_meta", "requires_grad"})
#: Where these both call a layer and read its weight, the reading is in a branch for floats.
_EXPECT_SWAPS = ("torch.", "transformers.")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in nn.Module.named_modules(model)
        if isinstance(module, nn.Linear) or descends_from(module, "transformers", "Conv1D")
    }


def last_layer(model: nn.Module) -> nn.Module:
    """The owner of the last parameter, which transformers takes for a head."""
    names = [name for name, _ in nn.Module.named_parameters(model)]
    return dict(nn.Module.named_modules(model))[names[-1].rpartition(".")[0]] if names else model


def read_directly(model: nn.Module) -> set[nn.Module]:
    """The linear layers whose weight is used by the forward of another module."""
    found = set()
    for parent in nn.Module.modules(model):
        for path in _paths_to_weights(type(parent)):  # type: ignore[arg-type]
            found.add(_follow(parent, path))
    return {layer for layer in linear_layers(model).values() if layer in found}


def unfuse_encoder_layers(model: nn.Module) -> bool:
    """Whether torch's fused encoder layer had to be switched off, which reads weights directly."""
    layers = [
        module
        for module in nn.Module.modules(model)
        if isinstance(module, nn.TransformerEncoderLayer)
        and {type(module.linear1), type(module.linear2)} != {nn.Linear}
    ]
    for layer in layers:
        layer.activation_relu_or_gelu = 0
    for module in nn.Module.modules(model):
        if isinstance(module, nn.TransformerEncoder) and module.layers[0] in layers:
            module.use_nested_tensor = False
    return bool(layers)


def _follow(parent: nn.Module, path: _Chain) -> nn.Module | None:
    children = dict(torch_internals.own_children(parent))
    child = children.get(path[0])
    return _follow(child, path[1:]) if child is not None and path[1:] else child


@functools.lru_cache(maxsize=1024)
def _paths_to_weights(cls: type) -> frozenset[_Chain]:
    chains = _chains_from_forward(cls)
    paths = set()
    for chain in chains:
        if "weight" in chain[1:]:
            end = chain.index("weight", 1)
            if _HARMLESS.isdisjoint(chain[end:]):
                paths.add(chain[:end])
    forward = getattr(cls, "forward", None)
    if str(getattr(forward, "__module__", "")).startswith(_EXPECT_SWAPS):
        paths -= chains
    return frozenset(paths)


def _chains_from_forward(cls: type) -> set[_Chain]:
    """Those in ``forward``, and in the methods and properties that it reaches."""
    chains: set[_Chain] = set()
    pending, seen = {"forward"}, set()
    while pending:
        seen.add(name := pending.pop())
        method = inspect.getattr_static(cls, name, None)
        method = method.fget if isinstance(method, property) else method
        code = getattr(inspect.unwrap(method), "__code__", None) if callable(method) else None
        if isinstance(code, types.CodeType) and code.co_argcount:
            chains.update(_chains_in(code, code.co_varnames[0]))
            pending = {chain[0] for chain in chains} - seen
    return chains


def _chains_in(code: types.CodeType, self_name: str) -> Iterator[_Chain]:
    chain: list[str] | None = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if chain is not None and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(instruction.argval)
            continue
        if chain:
            yield tuple(chain)
        chain = [] if _loads(instruction, self_name) else None
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _chains_in(constant, self_name)


def _loads(instruction: dis.Instruction, variable: str) -> bool:
    if "LOAD_FAST" not in instruction.opname and instruction.opname != "LOAD_DEREF":
        return False
    # From Python 3.13 one instruction may name two variables.
    names = instruction.argval
    return bool((names[-1] if isinstance(names, tuple) else names) == variable)

"""A copy of a subject whose parameters are on the meta device, for other libraries to change."""

from typing import Any

import torch
from torch import nn

from nbsize.introspect import torch_internals
from nbsize.models.subject import Subject
from nbsize.readers.tree import layer_tree, owned_parameters
from nbsize.records.errors import CopyError, one_line
from nbsize.tracer.op_cache import storage_key
from nbsize.tracer.real_ops import is_dense
from nbsize.twin.adjusting import rebuilt_wrapper, retie
from nbsize.twin.copying import Copier


class MetaCopy:
    """It shares the user's buffers, whose values a trace may need. Nothing may write to them."""

    def __init__(self, original: Subject) -> None:
        self.assumptions: list[str] = []
        self._nodes = layer_tree(original.model, original.others)
        parameters = [parameter for _, parameter in owned_parameters(self._nodes)]
        self._parameters = set(map(id, parameters))
        self._storages = {
            storage_key(item): torch.UntypedStorage(item.untyped_storage().nbytes(), device="meta")
            for item in parameters
            if _has_storage(item)
        }
        self._copy = Copier(torch.device("cpu"))
        self._copy.replace(torch.device, lambda same: same)
        self._copy.replace(torch.Tensor, self._copy_tensor)
        try:
            retie(original.model, self._copy, self.assumptions.append)
            self.model, self._others = self._copy((original.model, dict(original.others)))
        except Exception as error:
            raise CopyError(f"Could not copy the model: {one_line(error)}") from error

    def as_subject(self) -> Subject:
        """The copy as it is now, standing for the original wherever a step names that."""
        pairs = {id(original): (original, copy) for original, copy in self._copy.pairs()}
        # In reverse, so that a weight which is no longer tied goes to its first owner.
        for node in reversed(self._nodes):
            now = dict(torch_internals.own_parameters(self._copy(node.module)))
            for name, parameter in torch_internals.own_parameters(node.module):
                if name in now:
                    pairs[id(parameter)] = parameter, now[name]
        return Subject(self.model, self._others, list(pairs.values()))

    def _copy_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        if _has_storage(tensor) and storage_key(tensor) in self._storages:
            layout: Any = tensor.storage_offset(), tensor.shape, tensor.stride()
            copy = torch.empty(0, dtype=tensor.dtype, device="meta")
            copy.set_(self._storages[storage_key(tensor)], *layout)
            copy = copy.as_subclass(type(tensor))
        elif id(tensor) not in self._parameters:
            return tensor
        elif torch_internals.overrides_dispatch(type(tensor)):
            copy = rebuilt_wrapper(tensor, self._copy)
        else:
            copy = nn.Parameter(tensor.detach(), requires_grad=False)
        copy.requires_grad = tensor.requires_grad
        return copy


def _has_storage(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not torch_internals.overrides_dispatch(type(tensor))

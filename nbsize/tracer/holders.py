"""Looks in layers and optimizers, and records which allocations they hold as what."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any, cast

import torch
from torch.optim import Optimizer

from nbsize.analysis.weight_columns import weight_devices, weight_tensors
from nbsize.hardware.family import GPU_TYPES
from nbsize.introspect import distributed_internals, torch_internals
from nbsize.introspect.tensors import stored_parts, tensors_in
from nbsize.libraries import optimizer_catalog
from nbsize.libraries.offloading import Resting
from nbsize.readers.module import attribute_tensors
from nbsize.readers.tree import Node, owned_parameters
from nbsize.records.inventory import Inventory, TensorRecord
from nbsize.records.schema import INPUT, ROOT
from nbsize.records.trace import Allocation, Emptied, Use
from nbsize.tracer.cuda.calls import place_of
from nbsize.tracer.phantom import Phantom, records_in
from nbsize.tracer.real_ops import real_allocations
from nbsize.tracer.recorder import Recorder
from nbsize.tracer.spaces import Residence
from nbsize.tracer.storage import StorageRecord, record_of


class Holders:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        #: Gives the layers as they are now.
        self.nodes: Callable[[], list[Node]] = list
        self.differentiable_inputs: list[torch.Tensor] = []
        self.layers_with_gradients: set[str] = set()
        #: The classes of those that have stepped.
        self.optimizers: set[type] = set()
        #: Whether tensors on the ``meta`` device count as nothing, as offloaded weights do.
        self.skips_meta = False
        #: Weights that take no memory until hooks read them from a file.
        self._on_disk: weakref.WeakSet[StorageRecord] = weakref.WeakSet()
        #: By layer and name, the allocations of weights that are only assumed to be on the GPU.
        self._assumed: dict[tuple[str, str], int] = {}

    def rest(self, resting: Resting) -> None:
        """Before the weights are recorded: these start off the GPU."""
        for record in (record for item in resting.duplicates for record in records_in(item)):
            record.unregistered_bytes = 0
        for record in (r for item in resting.on_host + resting.on_disk for r in records_in(item)):
            self._recorder.spaces.settle(record, Residence("chosen"))
        self._on_disk.update(record for item in resting.on_disk for record in records_in(item))

    def start_where_left(self) -> bool:
        """After a step: weights that it left off the GPU began there too. Returns if any did.

        A model is on the CPU for want of a GPU, so its weights count on one. But a step that ends
        with a block in host memory is written to begin that way. The next step shows its peak.
        """
        recorder, found = self._recorder, False
        assumed, self._assumed = self._assumed, {}
        tensors = self._stored_tensors() if recorder.spaces.is_in_use or self.skips_meta else {}
        alive = recorder.alive() if tensors else {}
        for key in assumed.keys() & tensors.keys():
            now, allocation = tensors[key], assumed[key]
            place = place_of(now)
            if now.is_meta or (place and (place.card is not None or place.reason == "chosen")):
                found = True
                recorder.spaces.add(allocation, on_host := Residence("chosen"))
                if allocation in alive:
                    # Hooks keep the first tensor, and copy it to the GPU from now on.
                    cast(StorageRecord, recorder.holder_of(allocation)).residence = on_host
                    recorder.spaces.is_in_use = True
        return found

    def register(self, inventory: Inventory) -> None:
        """Note the real storages that count as weights, so that reading them adds nothing."""
        known = self._recorder.registered
        self._recorder.registered = (
            None if inventory.storages is None else inventory.storages | (known or set())
        )

    def record_weights(self, inventory: Inventory) -> None:
        """The inventory gives the sizes, since it knows shared memory and what C++ objects hold."""
        recorder = self._recorder
        op = recorder.op("weights", ROOT)
        tensors = self._stored_tensors()
        # Weights that were left on the CPU when others went to a GPU are meant to be there.
        is_split = recorder.spaces.has_host and not weight_devices(inventory).isdisjoint(GPU_TYPES)
        for layer in inventory.layers:
            for weight in weight_tensors(layer):
                if not weight.nbytes:
                    continue
                form = weight.shape, weight.dtype
                allocation = Allocation(weight.nbytes, op, layer.name, "weight", form)
                kind, _, index = str(weight.device).partition(":")
                place = Residence("chosen") if is_split and kind == "cpu" else None
                if kind == "cuda" and index:
                    place = recorder.spaces.card(int(index))
                key = layer.name, weight.name
                position = self._record_weight(tensors.get(key), allocation, place)
                if position is not None and kind not in GPU_TYPES:
                    self._assumed[key] = position
        self._label_parameters()

    def _record_weight(
        self, tensor: torch.Tensor | None, allocation: Allocation, place: Residence | None
    ) -> int | None:
        """Returns its allocation, if that is on the first GPU and the step could free it."""
        recorder = self._recorder
        if tensor is not None and self._is_skipped(tensor):
            return None
        records = [] if tensor is None else recorder.records_of(tensor)
        if records and records[0] in self._on_disk:
            records[0].is_weight = True
            return None
        if any(record.allocation is not None and not record.is_weight for record in records):
            # The trace saw this memory being made or read before its layer was first called.
            for seen in records:
                recorder.hold(seen.allocation, "weight", allocation.layer)
                seen.version.from_weights = True
            return None
        is_wrapper = tensor is not None and not isinstance(tensor, Phantom) and records_in(tensor)
        record = records[0] if records and not is_wrapper else None
        # A weight that has a storage to itself is freed if the step replaces it.
        if record and record.allocation is None and record.version.nbytes == allocation.nbytes:
            record.allocation = recorder.allocate(allocation, holder=record)
            recorder.uses[record.allocation] = "weight"
            record.is_weight = True
            recorder.spaces.settle(record, place or record.residence)
            return None if record.residence else record.allocation
        recorder.allocate(allocation)
        return None

    def _is_skipped(self, tensor: torch.Tensor) -> bool:
        return self.skips_meta and tensor.is_meta

    def record_attributes(self, inventory: Inventory) -> None:
        """Tensors that layers hold without having registered them."""
        recorder = self._recorder
        op = recorder.op("attributes", ROOT)
        for layer, attribute, tensor in self._attribute_tensors(inventory):
            for record in () if self._is_skipped(tensor) else recorder.records_of(tensor):
                if record.allocation is None:
                    nbytes = record.version.nbytes
                    allocation = Allocation(nbytes, op, layer, "unregistered", record.form)
                    record.allocation = recorder.allocate(allocation, holder=record)
                    if attribute.device == "cpu":
                        recorder.spaces.find(record, nbytes)

    def record_gradients(self) -> None:
        """Gradients that real parameters had before the trace began."""
        recorder = self._recorder
        for layer, parameter in owned_parameters(self.nodes()):
            gradient = parameter.grad if parameter.is_leaf else None
            for record in recorder.records_of(gradient) if gradient is not None else ():
                if record.allocation is None:
                    op, nbytes = recorder.op("gradients", ROOT), record.version.nbytes
                    allocation = Allocation(nbytes, op, layer, "grad", record.form)
                    record.allocation = recorder.allocate(allocation, holder=record)

    def find_lazy_weights(self, before: Inventory) -> None:
        """Label the weights that had no size yet when ``before`` was read."""
        known = {
            (layer.name, weight.name)
            for layer in before.layers
            for weight in weight_tensors(layer)
            if weight.nbytes is not None
        }
        for (layer, name), tensor in self._registered_tensors().items():
            if (layer, name) not in known:
                self.hold([tensor], "weight", layer)

    def find_replaced_weights(self, inventory: Inventory | None = None) -> None:
        """Parameters, buffers and attributes that the step has put new tensors in."""
        for layer, _, tensor in self._attribute_tensors(inventory) if inventory else ():
            self.hold([tensor], "unregistered", layer)
        for (layer, _), tensor in self._registered_tensors().items():
            self.hold([tensor], "weight", layer)

    def unreached_layers(self, called: set[str]) -> set[str]:
        """The layers with parameters that were neither called nor read by any op."""
        unread: dict[str, bool] = {}
        for layer, parameter in owned_parameters([n for n in self.nodes() if n.name not in called]):
            is_unread = all(record.is_unread for record in records_in(parameter))
            if self._recorder.has_ranks and self.layers_with_gradients and parameter.requires_grad:
                # FSDP reads every weight in order to gather it.
                is_unread = layer not in self.layers_with_gradients
            unread[layer] = unread.get(layer, True) and is_unread
        return {layer for layer, is_unread in unread.items() if is_unread}

    def empty_layers(self) -> None:
        """Have each layer in turn drop what it holds, to see what that frees. It ends the twin."""
        for node in reversed(self.nodes()):
            self._recorder.mark(Emptied(node.name))
            state = vars(node.module)
            for name in state.keys() - torch_internals.MODULE_MACHINERY:
                del state[name]
            torch_internals.drop_buffers_and_hooks(node.module)
        self._recorder.record_frees()

    def find_gradients(self) -> None:
        parameters = self._label_parameters()
        owners = [(INPUT, tensor) for tensor in self.differentiable_inputs]
        gradients = [
            (layer, tensor.grad)
            for layer, tensor in [*owners, *parameters]
            if tensor.is_leaf and tensor.grad is not None
        ]
        self.layers_with_gradients.update(layer for layer, _ in gradients)
        # FSDP keeps the gradients of a whole unit in one buffer, which belongs to that unit.
        homes: dict[StorageRecord, str] = {}
        for layer, gradient in gradients:
            for record in records_in(gradient):
                is_flat = self._recorder.has_ranks and record in homes
                record.layer = homes[record] = (
                    _enclosing(homes[record], layer) if is_flat else layer
                )
        for layer, gradient in gradients:
            records = records_in(gradient) if self._recorder.has_ranks else []
            self.hold([gradient], "grad", records[0].layer if records else layer)

    def _find_state(self, optimizer: Optimizer) -> None:
        states: Mapping[Any, Any] = optimizer.state
        for parameter, state in states.items():
            # LBFGS files the history of all parameters under the first.
            is_per_layer = not isinstance(optimizer, torch.optim.LBFGS)
            self.hold(
                _state_tensors(state),
                "optimizer",
                self._layer_of(parameter) if is_per_layer else ROOT,
            )
        # Without a GPU, a paged optimizer makes ordinary tensors.
        has_host = self._recorder.spaces.has_host
        for tensor in optimizer_catalog.paged_state(optimizer) if has_host else ():
            for record in records_in(tensor):
                # Not by way of its residence, since the GPU's kernels do read it.
                self._recorder.spaces.add(record.allocation, Residence("chosen"))
        # Some keep master weights or moments in attributes, or step copies of the model's weights.
        elsewhere = {key: item for key, item in vars(optimizer).items() if key != "state"}
        for tensor in tensors_in(elsewhere):
            for record in records_in(tensor):
                if record.is_unread and record.unregistered_bytes:
                    self._recorder.note_read(record)
                if record.allocation not in self._recorder.uses:
                    self._recorder.hold(record.allocation, "optimizer", record.layer)

    def hold(self, tensors: list[torch.Tensor], use: Use, layer: str | None = None) -> None:
        for tensor in tensors:
            if type(tensor) is Phantom:
                self._recorder.hold(record_of(tensor).allocation, use, layer)
                continue
            allocations = [record.allocation for record in self._recorder.records_of(tensor)]
            for allocation in allocations + real_allocations(self._recorder, tensor):
                self._recorder.hold(allocation, use, layer)

    def hold_inputs(self, tensors: list[torch.Tensor]) -> None:
        counted = [item for item in tensors if not self._is_skipped(item)]
        for record in (record for item in counted for record in self._recorder.records_of(item)):
            self._recorder.note_read(record)
            if record.allocation not in self._recorder.uses:
                self._recorder.hold(record.allocation, "input", INPUT)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        position = self._recorder.position
        position.before_optimizer_step()
        if position.layers:
            return
        # In a gradient hook, or for master weights, these are gone by the end of backward.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.is_leaf and parameter.grad is not None:
                    self.hold([parameter.grad], "grad", self._layer_of(parameter))

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        # What an optimizer keeps inside a forward, as in meta-learning, is an activation.
        if not self._recorder.position.layers:
            self.optimizers.add(type(optimizer))
            self._find_state(optimizer)
            self._recorder.position.after_optimizer_step()

    def _layer_of(self, parameter: object) -> str:
        records = (
            self._recorder.records_of(parameter) if isinstance(parameter, torch.Tensor) else []
        )
        return records[0].layer if records else ROOT

    def _label_parameters(self) -> list[tuple[str, torch.Tensor]]:
        """Charge each parameter to its layer. Shared storage goes to its first owner.

        Returns the parameters with their layers, last first.
        """
        parameters = list(owned_parameters(self.nodes()))[::-1]
        for layer, parameter in parameters:
            for record in self._recorder.records_of(parameter):
                record.layer = layer
        return parameters

    def _attribute_tensors(
        self, inventory: Inventory
    ) -> Iterator[tuple[str, TensorRecord, torch.Tensor]]:
        """The plain tensor attributes that ``inventory`` counts, each with its layer's name."""
        for node, layer in zip(self.nodes()[::-1], inventory.layers[::-1], strict=True):
            counted = {
                item.name: item
                for item in layer.tensors
                if item.role == "attribute" and item.nbytes
            }
            for name, tensor in attribute_tensors(node) if counted else ():
                if name in counted:
                    yield node.name, counted[name], tensor

    def _stored_tensors(self) -> dict[tuple[str, str], torch.Tensor]:
        """Also the parts of each quantized tensor, by the names that the inventory gives them."""
        tensors = self._registered_tensors()
        return tensors | {
            (layer, path): part
            for (layer, name), tensor in tensors.items()
            if not isinstance(tensor, Phantom) and records_in(tensor)
            for path, part in stored_parts(tensor, name)
        }

    def _registered_tensors(self) -> dict[tuple[str, str], torch.Tensor]:
        return {
            (node.name, name): distributed_internals.local_part(tensor)
            for node in self.nodes()
            for own in (torch_internals.own_parameters, torch_internals.own_buffers)
            for name, tensor in own(node.module)
        }


def _state_tensors(state: Any) -> list[torch.Tensor]:
    is_flat = type(state) is dict and all(type(item) is Phantom for item in state.values())
    return list(state.values()) if is_flat else tensors_in(state)


def _enclosing(first: str, second: str) -> str:
    """The innermost layer that is or contains both."""
    pairs = zip(first.split("."), second.split("."), strict=False)
    shared = takewhile(lambda pair: pair[0] == pair[1], pairs)
    return ".".join(name for name, _ in shared) or ROOT

"""The hooks with which accelerate and diffusers keep weights off the GPU between calls.

The hooks themselves run on a twin. They only need the twin's weights to start where theirs are.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.patching import diverted
from nbsize.introspect.tensors import tensors_in

_GROUPS = "diffusers.hooks.group_offloading"
#: The attributes in which accelerate and diffusers keep a layer's hooks.
_HOOK_NAMES = frozenset({"_hf_hook", "_diffusers_hook"})
#: By module and function, the code that means the host, whatever device it has been given.
SENDS_TO_HOST = frozenset({(_GROUPS, "_offload_to_memory"), (_GROUPS, "_offload_to_disk")})
#: The modules whose copies of tensors are copies of weights.
MOVE_WEIGHTS = frozenset({_GROUPS, "accelerate.utils.modeling", "torch.nn.modules.module"})


@dataclass
class Resting:
    """Where hooks keep a twin's weights while no layer needs them."""

    on_host: list[torch.Tensor] = field(default_factory=list)
    on_disk: list[torch.Tensor] = field(default_factory=list)
    #: The hooks' own copies of those weights, which the twin's weights now stand for.
    duplicates: list[torch.Tensor] = field(default_factory=list)


class _Files(dict[str, torch.Tensor]):
    """Weights on disk, each of which is read into a new tensor whenever it is asked for."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return super().__getitem__(name).clone()


def has_hooks(module: nn.Module) -> bool:
    """Whether hooks move this layer's weights, or those of the layers in it."""
    if vars(module).keys().isdisjoint(_HOOK_NAMES):
        return False
    return bool(_groups(module)) or any(
        _moves_whole_model(hook) or _loads_weights(hook) for hook in _accelerates_hooks(module)
    )


def names_gpu(module: nn.Module) -> bool:
    """Whether this layer's hooks would run it on a GPU."""
    devices = [getattr(hook, "execution_device", None) for hook in _accelerates_hooks(module)]
    devices += [group.onload_device for group in _groups(module)]
    return any(isinstance(item, int) or str(item).startswith("cuda") for item in devices)


def finding_a_gpu(gpu_type: str) -> AbstractContextManager[None]:
    """diffusers remembers for good the accelerator that it first found, which may be none."""
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if not hasattr(pipelines, "get_device"):
        return nullcontext()
    return diverted(pipelines, "get_device", lambda original: gpu_type)


def take_over(layers: Iterable[nn.Module], host: torch.device, *, has_host: bool) -> Resting:
    """Have a twin's hooks move the twin's own weights, and read no file."""
    resting = Resting()
    groups: dict[int, Any] = {}
    stores: dict[int, Mapping[str, Any]] = {}
    for layer in layers:
        groups |= {id(group): group for group in _groups(layer)}
        for hook in _accelerates_hooks(layer):
            if _moves_whole_model(hook):
                resting.on_host += weights_of(layer)
            elif _loads_weights(hook):
                in_memory = _take_over_weights_map(hook, layer, resting)
                stores[id(in_memory)] = in_memory
    resting.duplicates += tensors_in(list(stores.values()))
    for group in groups.values():
        _take_over_group(group, host, resting, has_host=has_host)
    return resting


def _take_over_weights_map(hook: Any, layer: nn.Module, resting: Resting) -> Mapping[str, Any]:
    """Returns the state dict that the hook had in memory."""
    from accelerate.utils import named_module_tensors  # type: ignore[import-untyped]

    store, prefix = hook.weights_map, ""
    while descends_from(store, "accelerate", "PrefixedDataset"):
        store, prefix = store.dataset, store.prefix + prefix
    in_memory: Mapping[str, Any] = getattr(store, "state_dict", store)
    named = named_module_tensors(
        layer, hook.offload_buffers, hook.place_submodules, remove_non_persistent=True
    )
    weights = {name: tensor.detach() for name, tensor in named}
    on_disk = {name for name in weights if prefix + name not in in_memory}
    for name, tensor in weights.items():
        (resting.on_disk if name in on_disk else resting.on_host).append(tensor)
    hook.weights_map = _Files(weights) if on_disk else weights
    return in_memory


def _take_over_group(group: Any, host: torch.device, resting: Resting, *, has_host: bool) -> None:
    weights = [*chain(*map(weights_of, group.modules)), *group.parameters, *group.buffers]
    is_on_disk = getattr(group, "offload_to_disk_path", None) is not None
    # With a CPU alone, such weights count throughout: nothing shows when they would be read.
    (resting.on_disk if is_on_disk and has_host else resting.on_host).extend(weights)
    resting.duplicates += group.cpu_param_dict.values()
    group.offload_device = host
    if group.stream is not None or (is_on_disk and has_host):
        # With a stream, a group goes back to tensors that it keeps, and copies nothing to the host.
        # That is also how a file behaves.
        group.stream = torch.cuda.Stream() if group.stream else torch.cuda.current_stream()
        group.cpu_param_dict = {weight: weight.detach() for weight in weights}
    group.offload_to_disk_path = None


def weights_of(module: nn.Module) -> list[torch.Tensor]:
    return [*nn.Module.parameters(module), *nn.Module.buffers(module)]


def _accelerates_hooks(module: nn.Module) -> Iterator[Any]:
    pending = [vars(module)["_hf_hook"]] if "_hf_hook" in vars(module) else []
    while pending:
        yield (hook := pending.pop())
        pending += getattr(hook, "hooks", ())


def _moves_whole_model(hook: Any) -> bool:
    return descends_from(hook, "accelerate", "CpuOffload")


def _loads_weights(hook: Any) -> bool:
    return descends_from(hook, "accelerate", "AlignDevicesHook") and bool(hook.offload)


def _groups(module: nn.Module) -> list[Any]:
    hooks = getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values()
    return [hook.group for hook in hooks if descends_from(hook, "diffusers", "GroupOffloadingHook")]

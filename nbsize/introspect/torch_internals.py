"""torch's private parts for tensors, modules, ops and autograd, behind names that will last.

``private_api.py`` explains how each private name is declared.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, cast

import torch
from torch import nn

from nbsize.introspect.ancestry import descends_from
from nbsize.introspect.modules import override
from nbsize.introspect.private_api import (
    COMPILED,
    COMPILING,
    GPU,
    GRAD_SCALER,
    ISOLATION,
    READING,
    SPARSE,
    TORCHSCRIPT,
    TRACING,
    Feature,
)

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

    Op = torch._ops.OpOverload
else:
    Op = TRACING.find("torch._ops.OpOverload")
    TorchDispatchMode = TRACING.find("torch.utils._python_dispatch.TorchDispatchMode")

OPERATOR_TYPES = (
    TRACING.find("torch._ops.OperatorBase"),
    TRACING.find("torch._ops.OpOverloadPacket"),
    TRACING.find("torch._library.custom_ops.CustomOpDef"),
)

# Tensors

NO_TORCH_FUNCTION = TRACING.find("torch._C._disabled_torch_function_impl")
_NO_TORCH_DISPATCH = READING.find("torch._C._disabled_torch_dispatch_impl")
#: A context in which ops skip Python and act on a tensor's own metadata and memory.
without_dispatch = ISOLATION.find("torch._C._DisableTorchDispatch")
without_functions = ISOLATION.find("torch._C.DisableTorchFunction")
has_function_mode = TRACING.find("torch._C._is_torch_function_mode_enabled")
without_subclass_functions = TRACING.find("torch._C.DisableTorchFunctionSubclass")
#: ``(cls, size, strides, storage_offset, dtype=, device=)``: a tensor with no memory behind it.
hollow_tensor = TRACING.find("torch.Tensor._make_wrapper_subclass")
_has_storage = TRACING.find("torch._C._has_storage")
_storage_use_count = TRACING.find("torch._C._storage_Use_Count")
_is_wrapped = TRACING.find("torch._C._functorch.is_functorch_wrapped_tensor")
_unwrapped = TRACING.find("torch._C._functorch.get_unwrapped")
_is_batched_by_autograd = TRACING.find("torch._C._functorch.is_legacy_batchedtensor")
# Looked up once, as this runs for every view.
_SET = torch.Tensor.set_


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> None:
    """Point a tensor at a storage, unseen by modes and subclasses."""
    with without_dispatch(), without_functions():
        _SET(tensor, storage, offset, shape, strides)


def overrides_dispatch(cls: type[Any]) -> bool:
    return bool(cls.__torch_dispatch__ is not _NO_TORCH_DISPATCH)


_COLLECTOR_BREAKS_STORAGES = torch.__version__ < "2.10"


def change_class(storage: torch.UntypedStorage, cls: type[torch.UntypedStorage]) -> None:
    """Make a storage an instance of a subclass, whose attributes last as long as the storage."""
    storage.__class__ = cls
    if _COLLECTOR_BREAKS_STORAGES:
        # The collector would wipe its attributes while a tensor still uses it, or abort the process
        # by running just as torch takes the object over from Python.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))


def has_storage(tensor: torch.Tensor) -> bool:
    """On an older torch, the garbage collector can list a tensor whose storage is gone."""
    with without_functions():
        return bool(_has_storage(tensor))


@READING.uses("torch.UntypedStorage", "_cdata")
def storage_identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


@SPARSE.uses("torch.Tensor", "_values _indices")
def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The dense tensors behind a sparse one; empty for any other layout."""
    layout = tensor.layout
    if layout == torch.sparse_coo:
        SPARSE.require()
        return {"values": tensor._values(), "indices": tensor._indices()}
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        rows, columns = tensor.crow_indices(), tensor.col_indices()
    elif layout in (torch.sparse_csc, torch.sparse_bsc):
        rows, columns = tensor.row_indices(), tensor.ccol_indices()
    else:
        return {}
    return {"values": tensor.detach().values(), "row_indices": rows, "column_indices": columns}


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor under the wrappers of ``vmap``, ``grad`` and the like."""
    while _is_wrapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def is_batched(tensor: torch.Tensor) -> bool:
    """By ``vmap`` or another transform, or by autograd's ``is_grads_batched``."""
    return bool(_is_wrapped(tensor) or _is_batched_by_autograd(tensor))


@TRACING.uses("torch.nn.Parameter", "_is_param")
def mark_as_parameter(tensor: torch.Tensor) -> None:
    """How a tensor subclass passes ``isinstance(tensor, nn.Parameter)``."""
    tensor._is_param = True


@TRACING.uses("torch.Tensor", "_version")
def write_count(tensor: torch.Tensor) -> int | None:
    """It rises with each write in place. A tensor made in inference mode has none."""
    with without_subclass_functions():
        return None if tensor.is_inference() else int(tensor._version)


@TRACING.uses("torch.Tensor", "_backward_hooks _post_accumulate_grad_hooks")
def copy_hooks(original: torch.Tensor, twin: torch.Tensor, copy: Callable[[Any], Any]) -> None:
    """Give ``twin`` copies of the hooks that backward calls for ``original``."""
    with without_subclass_functions():
        if not (twin.requires_grad and twin.is_leaf):
            return
        for hook in list((original._backward_hooks or {}).values()):
            twin.register_hook(copy(hook))
        for hook in list((original._post_accumulate_grad_hooks or {}).values()):
            twin.register_post_accumulate_grad_hook(copy(hook))


def drop_hooks(tensor: torch.Tensor) -> None:
    with without_subclass_functions():
        for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks):
            if hooks:
                hooks.clear()


def has_no_tensor(storage: torch.UntypedStorage) -> bool:
    """Whether this Python object is all that keeps the storage alive."""
    return int(_storage_use_count(storage._cdata)) <= 1


@TRACING.uses("torch.Tensor", "_is_view")
def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


# Modules

#: The attributes that every module has, none of which is the user's.
MODULE_MACHINERY = frozenset(vars(nn.Module()))
#: Those of them that hold its children and its parameters.
MEMBER_TABLES = ("_modules", "_parameters")
_OTHER_TABLES = [
    name
    for name, item in vars(nn.Module()).items()
    if isinstance(item, dict) and name not in MEMBER_TABLES
]


def is_initialised(module: nn.Module) -> bool:
    return hasattr(module, "_modules")


def has_buffers_or_hooks(module: nn.Module) -> bool:
    return any(map(vars(module).get, _OTHER_TABLES))


def _members(table: Mapping[str, Any]) -> list[tuple[str, Any]]:
    # Most are empty, and this runs many times for each module.
    return [(name, value) for name, value in table.items() if value is not None] if table else []


@READING.uses("torch.nn.Module", "_parameters")
def own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _members(module._parameters)


@READING.uses("torch.nn.Module", "_buffers")
def own_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return _members(module._buffers)


@READING.uses("torch.nn.Module", "_modules")
def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return _members(module._modules)


def modules_in(model: nn.Module) -> list[nn.Module]:
    """What ``model.modules()`` gives, several times as fast, since it spells out no names."""
    found: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [model]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            if module._modules:
                pending += reversed(list(module._modules.values()))
    return list(found.values())


@TRACING.uses("torch.nn.Module", "_apply")
def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace every parameter, gradient and buffer, as ``Module.to`` does."""
    module._apply(convert)


def set_members(
    module: nn.Module, children: Mapping[str, nn.Module], parameters: Mapping[str, torch.Tensor]
) -> None:
    """Register members under any names, even ``forward`` or ``training``, which torch refuses."""
    vars(module).update(_modules=dict(children), _parameters=dict(parameters))


@TRACING.uses("torch.nn.Module", "_forward_hooks _forward_pre_hooks _backward_hooks")
def drop_buffers_and_hooks(module: nn.Module) -> None:
    vars(module).update(_buffers={}, _forward_hooks={}, _forward_pre_hooks={}, _backward_hooks={})


@TRACING.uses("torch.nn.Module", "_call_impl _compiled_call_impl")
def wrap_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap ``module(...)``, hooks included.

    Unlike a hook this works on TorchScript modules, and it leaves fast paths switched on.
    """
    override(module, _call_impl=wrap(module._call_impl))
    if is_compiled_in_place(module):
        override(module, _compiled_call_impl=wrap(vars(module)["_compiled_call_impl"]))


@COMPILED.uses("torch._dynamo.OptimizedModule", "_orig_mod")
def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a ``torch.compile`` wrapper."""
    if descends_from(module, "torch", "OptimizedModule"):
        COMPILED.require()
    return module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


@TORCHSCRIPT.uses("torch._C", "ModuleDict ConcreteModuleType.from_jit_type ScriptModule._type")
@TORCHSCRIPT.uses("torch.jit", "RecursiveScriptModule._c _recursive.wrap_cpp_module")
def copy_script_module(module: torch.jit.ScriptModule, copy: Callable[[Any], Any]) -> nn.Module:
    """A TorchScript module with the same code, whose attributes have been through ``copy``."""
    TORCHSCRIPT.require()

    def copy_compiled(compiled: Any) -> Any:
        result = compiled.__copy__()
        children = dict(torch._C.ModuleDict(compiled).items())
        declared: Any = torch._C.ConcreteModuleType.from_jit_type(compiled._type())
        for name in declared.get_attributes():
            if name not in children:
                value = compiled.getattr(name)
                if isinstance(value, torch.Tensor | list | tuple | dict):
                    result.setattr(name, copy(value))
        for name, child in children.items():
            result.setattr(name, copy_compiled(child))
        return result

    return cast(nn.Module, torch.jit._recursive.wrap_cpp_module(copy_compiled(module._c)))


def source_class_name(module: nn.Module) -> str:
    """The dotted name of a module's class or, for TorchScript, of the class it was made from."""
    if isinstance(module, torch.jit.ScriptModule):
        TORCHSCRIPT.require()
        return str(module._c._type().qualified_name())
    return f"{type(module).__module__}.{type(module).__name__}"


@TORCHSCRIPT.uses("torch.ScriptObject", "_get_method _has_method")
def script_object_state(packed: Any) -> Any:
    """Copies of what a C++ object would be pickled as, or None if it cannot be."""
    TORCHSCRIPT.require()
    return packed._get_method("__getstate__")() if packed._has_method("__getstate__") else None


# Operators


@TRACING.uses("torch._ops.OpOverload", "_schema")
@functools.cache
def argument_names(op: Op) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


@functools.cache
def written_arguments(op: Op) -> frozenset[str]:
    return frozenset(
        argument.name
        for argument in op._schema.arguments
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def named_arguments(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by name, with the defaults that the dispatcher leaves out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(argument_names(op), args, strict=False)) | kwargs


def result_types(op: Op) -> list[str]:
    return [str(result.type) for result in op._schema.returns]


def find_op(name: str) -> Op | None:
    """The aten op called ``add.Tensor`` or ``relu``, or None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


@TRACING.uses("torch._C", "_dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key")
@TRACING.uses("torch", "_C.DispatchKey.CompositeImplicitAutograd _ops.OpOverload._op_dk")
def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """The C++ function that defines ``op`` in terms of other ops, where that is all it has."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    if torch._C._dispatch_has_kernel(name) and has_kernel(name, key):
        return None if has_kernel(name, "CPU") else functools.partial(op._op_dk, key)
    return None


@TRACING.uses("torch._C", "_push_on_torch_dispatch_stack _pop_torch_dispatch_stack")
class DispatchMode(TorchDispatchMode):
    """Sees every op below autograd, in this thread only."""

    def __init__(self) -> None:
        # No trace gets by without a dispatch mode, so this is where tracing begins.
        for feature in (READING, ISOLATION, TRACING):
            feature.require()
        super().__init__()  # type: ignore[no-untyped-call]

    # torch's own versions of these also keep process-wide flags, for its compiler.
    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *details: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # The default wraps each op in a call that first imports dynamo, which takes seconds.
        return False


# Autograd

#: The number that the next autograd node will get.
next_node_number: Callable[[], int] = TRACING.find("torch._C._autograd._get_sequence_nr")
_running_node = TRACING.find("torch._C._current_autograd_node")
_graph_task: Callable[[], int] = TRACING.find("torch._C._current_graph_task_id")


@TRACING.uses("torch._C._FunctionBase", "_sequence_nr")
def running_node_number() -> int | None:
    node = _running_node()
    return None if node is None else int(node._sequence_nr())


def running_node_name() -> str:
    """Such as ``GatherBackward0``, or "" outside backward."""
    node = _running_node()
    return "" if node is None else str(node.name())


def is_in_backward() -> bool:
    return _graph_task() != -1


@TRACING.uses("torch.autograd.Variable", "_execution_engine.queue_callback")
def after_backward(callback: Callable[[], None]) -> None:
    """Have the backward that is running call this when it has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


@TRACING.uses("torch.Tensor", "_base")
def view_base(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


@TRACING.uses("torch._C._autograd", "_get_creation_meta _set_creation_meta")
def copy_view_permissions(source: torch.Tensor, view: torch.Tensor) -> None:
    """Let ``view`` be written in place just where autograd would let ``source`` be."""
    autograd: Any = torch._C._autograd
    autograd._set_creation_meta(view, autograd._get_creation_meta(source))


# Functions to look for in a traceback or a stack, to tell what torch was doing

#: Makes the gradient of 1 that backward starts from.
SEEDS_BACKWARD = TRACING.find("torch.autograd._make_grads")
#: Raises if batch norm would train on one value per channel. Its caller tells nearly as much.
CHECKS_BATCH_NORM = getattr(nn.functional, "_verify_batch_size", nn.functional.batch_norm)


# CUDA

#: The functions, by owner and name, that torch calls before it first uses a GPU. Some of its
#: modules hold the first by a name of their own, and only a build with CUDA has the second.
STARTS_CUDA = ((torch.cuda, "_lazy_init"), (torch._C, "_cuda_init"))
TRACING.find("torch.cuda._lazy_init")
#: Without a GPU, a fake tensor mode calls it to fake one for the whole process. torch 2.10 and 2.11
#: free the fake when the calling thread ends, and the process crashes at its next use.
FAKES_CUDA = (torch._C, "_ensureCUDADeviceGuardSet")
#: Each way of changing a process-wide setting ends in one of these. None of them is required.
SETTERS = [
    "torch:set_anomaly_enabled",
    # torch has put a wrapper in the place of this module, which it keeps as `m`.
    "torch.backends:m.ContextProp.__set__",
    "torch.backends.cuda:cuBLASModule.__setattr__",
    *(f"torch._C:_set_sdp_use_{name}" for name in ("flash", "mem_efficient", "math", "cudnn")),
    *(f"torch._C:_set_cudnn_{name}" for name in ("enabled", "benchmark", "deterministic")),
    *(f"torch._C:_set_{name}" for name in ("default_dtype", "deterministic_algorithms")),
    *(f"torch._C:_set_{name}" for name in ("float32_matmul_precision", "cudnn_allow_tf32")),
    "torch._C:_set_mkldnn_enabled",
]


# Optimizers


@GRAD_SCALER.uses("torch.amp.GradScaler", "_device")
def move_scaler_to_cpu(scaler: torch.amp.GradScaler) -> None:
    GRAD_SCALER.require()
    scaler._device = "cpu"


@GPU.uses("torch.optim.optimizer", "_foreach_supported_types")
def steps_by_foreach(cls: type[Any]) -> bool:
    """Whether optimizers default to ``foreach`` for parameters of exactly this class."""
    return cls in sys.modules["torch.optim.optimizer"]._foreach_supported_types


@TRACING.uses("torch.optim.Optimizer", "_optimizer_step_pre_hooks")
def is_built(optimizer: torch.optim.Optimizer) -> bool:
    """Wrappers, such as accelerate's, skip the constructor and leave stepping to the one inside."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


# The processor


def processor_has(feature: str) -> bool:
    """By its name in ``torch.cpu.get_capabilities()``, which older releases lack."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    name = {"avx512_bw": "avx512", "amx_bf16": "amx_tile"}.get(feature, feature)
    return bool(getattr(torch.cpu, f"_is_{name}_supported", bool)())


# Measuring


def profiled_events(profiler: Any) -> list[tuple[str, int]]:
    """Each event's name and the bytes it allocated or freed, in order of time."""
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return [(event.name(), event.nbytes()) for event in events]


def free_cublas_workspaces() -> None:
    """Looked up only now, since a build without CUDA lacks it."""
    Feature("to measure on a GPU").find("torch._C._cuda_clearCublasWorkspaces")()


# Dispatch keys

#: The key under which ``spare_key.py`` intercepts ops.
SPARE_KEY = ISOLATION.find("torch._C.DispatchKey.AutocastIPU")
CPU_AUTOCAST = ISOLATION.find("torch._C.DispatchKey.AutocastCPU")
#: The keys that are switched on and off for this thread, and a context that sets both.
included_keys = ISOLATION.find("torch._C._dispatch_tls_local_include_set")
excluded_keys = ISOLATION.find("torch._C._dispatch_tls_local_exclude_set")
forcing_keys = ISOLATION.find("torch._C._ForceDispatchKeyGuard")
_without_transforms = ISOLATION.find("torch._C._DisableFuncTorch")


@contextmanager
def plain_torch() -> Iterator[None]:
    """Real kernels: no modes, interception, autocast or function transforms."""
    ISOLATION.require()
    with (
        forcing_keys(included_keys(), excluded_keys().add(SPARE_KEY).add(CPU_AUTOCAST)),
        _without_transforms(),
        without_functions(),
        without_dispatch(),
    ):
        yield


@COMPILING.uses("torch._C._autograd", "_get_current_graph_task_keep_graph")
def is_graph_retained() -> bool:
    """Whether the backward that is running was called with ``retain_graph``."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())

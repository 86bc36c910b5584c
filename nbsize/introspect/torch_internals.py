"""torch's private functions and attributes, so that a torch upgrade breaks little else.

``spare_key.py`` and ``function_modes.py`` have the rest.
Ops whose names start with an underscore are not here: the rules name them where they use them.
"""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

import torch
from torch import nn
from torch.nn.attention import SDPBackend
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._python_dispatch import TorchDispatchMode

from nbsize.introspect.modules import override

Op = torch._ops.OpOverload
OPERATOR_TYPES = (
    torch._ops.OperatorBase,
    torch._ops.OpOverloadPacket,
    torch._library.custom_ops.CustomOpDef,
)

# Tensors

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
#: A context in which ops skip Python and act on a tensor's own metadata and memory.
without_dispatch = torch._C._DisableTorchDispatch
without_functions = torch._C.DisableTorchFunction
has_function_mode = torch._C._is_torch_function_mode_enabled
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
#: ``(cls, size, strides, storage_offset, dtype=, device=)``: a tensor with no memory behind it.
hollow_tensor: Callable[..., Any] = torch.Tensor._make_wrapper_subclass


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
    return bool(cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl)


_COLLECTOR_BREAKS_STORAGES = torch.__version__ < "2.10"


def change_class(storage: torch.UntypedStorage, cls: type[torch.UntypedStorage]) -> None:
    """Make a storage an instance of a subclass, whose attributes last as long as the storage."""
    storage.__class__ = cls
    if _COLLECTOR_BREAKS_STORAGES:
        # The collector would wipe its attributes while a tensor still uses it, or abort the process
        # by running just as torch takes the object over from Python.
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))


def has_storage(tensor: torch.Tensor) -> bool:
    """An older torch can leave the collector the shell of a tensor that it has emptied."""
    with without_functions():
        return bool(torch._C._has_storage(tensor))


def storage_identity(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def sparse_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The dense tensors behind a sparse one; empty for any other layout."""
    layout = tensor.layout
    if layout == torch.sparse_coo:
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
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_batched(tensor: torch.Tensor) -> bool:
    """By ``vmap`` or another transform, or by autograd's ``is_grads_batched``."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_wrapped or torch._C._functorch.is_legacy_batchedtensor(tensor)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """How a tensor subclass passes ``isinstance(tensor, nn.Parameter)``."""
    tensor._is_param = True


def write_count(tensor: torch.Tensor) -> int | None:
    """It rises with each write in place. A tensor made in inference mode has none."""
    with without_subclass_functions():
        return None if tensor.is_inference() else int(tensor._version)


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
    return int(torch._C._storage_Use_Count(storage._cdata)) <= 1


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


# Modules

#: The attributes that every module has, none of which is the user's.
MODULE_MACHINERY = frozenset(vars(nn.Module()))


def is_initialised(module: nn.Module) -> bool:
    return hasattr(module, "_modules")


def own_parameters(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, value) for name, value in module._parameters.items() if value is not None]


def own_buffers(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, value) for name, value in module._buffers.items() if value is not None]


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, value) for name, value in module._modules.items() if value is not None]


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Replace every parameter, gradient and buffer, as ``Module.to`` does."""
    module._apply(convert)


def set_members(
    module: nn.Module, children: Mapping[str, nn.Module], parameters: Mapping[str, torch.Tensor]
) -> None:
    """Register members under any names, even ``forward`` or ``training``, which torch refuses."""
    vars(module).update(_modules=dict(children), _parameters=dict(parameters))


def drop_buffers_and_hooks(module: nn.Module) -> None:
    vars(module).update(_buffers={}, _forward_hooks={}, _forward_pre_hooks={}, _backward_hooks={})


def wrap_call(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap ``module(...)``, hooks included.

    Unlike a hook this works on TorchScript modules, and it leaves fast paths switched on.
    """
    override(module, _call_impl=wrap(module._call_impl), _compiled_call_impl=None)


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module inside a ``torch.compile`` wrapper."""
    return dict(own_children(module)).get("_orig_mod")


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def copy_script_module(module: torch.jit.ScriptModule, copy: Callable[[Any], Any]) -> nn.Module:
    """A TorchScript module with the same code, whose attributes have been through ``copy``."""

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
        return str(module._c._type().qualified_name())
    return f"{type(module).__module__}.{type(module).__name__}"


def script_object_state(packed: Any) -> Any:
    """Copies of what a C++ object would be pickled as, or None if it cannot be."""
    return packed._get_method("__getstate__")() if packed._has_method("__getstate__") else None


# Operators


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


def ops_with_kernel(dispatch_key: str) -> list[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(dispatch_key)
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """The C++ function that defines ``op`` in terms of other ops, where that is all it has."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    if torch._C._dispatch_has_kernel(name) and has_kernel(name, key):
        return None if has_kernel(name, "CPU") else functools.partial(op._op_dk, key)
    return None


def kernel_for_every_device(op: Op) -> Callable[..., Any] | None:
    """The C++ function that builds ``op`` of other ops below autograd, where it has one."""
    keys = torch._C.DispatchKey
    for key in (keys.CompositeExplicitAutograd, keys.CompositeExplicitAutogradNonFunctional):
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return functools.partial(op._op_dk, key)
    return None


def attention_priority() -> list[SDPBackend]:
    """The order in which attention's kernels are tried, enabled or not."""
    return [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]


def convolves_with_onednn(args: dict[str, Any]) -> bool:
    """Whether the CPU hands a convolution with these named meta arguments to oneDNN."""
    # A 1-D convolution would be copied into two dimensions before the choice is made.
    lift = [1] if args["input"].dim() == 3 else []
    operands = [
        torch.empty((), dtype=item.dtype, device="cpu").expand(
            *item.shape[:2], *lift, *item.shape[2:]
        )
        for item in (args["input"], args["weight"])
    ]
    stride, dilation = (lift + args[name] for name in ("stride", "dilation"))
    padding, extra = ([0] * len(lift) + args[name] for name in ("padding", "output_padding"))
    backend = torch._C._select_conv_backend(
        *operands, None, stride, padding, dilation, args["transposed"], extra, args["groups"], None
    )
    # By exclusion, because the transposed one has no name in Python.
    return not backend.name.startswith(("Slow", "Nnpack", "Winograd", "Xnnpack", "Empty"))


class DispatchMode(TorchDispatchMode):
    """Sees every op below autograd, in this thread only."""

    def __init__(self) -> None:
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
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def running_node_name() -> str:
    """Such as ``GatherBackward0``, or "" outside backward."""
    node = torch._C._current_autograd_node()
    return "" if node is None else str(node.name())


_graph_task: Callable[[], int] = torch._C._current_graph_task_id


def is_in_backward() -> bool:
    return _graph_task() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Have the backward that is running call this when it has finished."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def view_base(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def copy_view_permissions(source: torch.Tensor, view: torch.Tensor) -> None:
    """Let ``view`` be written in place just where autograd would let ``source`` be."""
    autograd: Any = torch._C._autograd
    autograd._set_creation_meta(view, autograd._get_creation_meta(source))


# Functions that tell, by standing in a traceback or a stack, what torch was doing

#: Makes the gradient of 1 that backward starts from.
SEEDS_BACKWARD: Any = torch.autograd._make_grads
#: Raises if batch norm would train on one value per channel.
CHECKS_BATCH_NORM: Any = nn.functional._verify_batch_size  # type: ignore[attr-defined]


# CUDA

#: The functions, by owner and name, that torch calls before it first uses a GPU. Some of its
#: modules hold the first by a name of their own, and only a build with CUDA has the second.
STARTS_CUDA = ((torch.cuda, "_lazy_init"), (torch._C, "_cuda_init"))
#: Without a GPU, a fake tensor mode calls it to fake one for the whole process. torch 2.10 and 2.11
#: free the fake when the calling thread ends, and the process crashes at its next use.
FAKES_CUDA = (torch._C, "_ensureCUDADeviceGuardSet")


# Optimizers


def move_scaler_to_cpu(scaler: torch.amp.GradScaler) -> None:
    scaler._device = "cpu"


def steps_by_foreach(cls: type[Any]) -> bool:
    """Whether optimizers default to ``foreach`` for parameters of exactly this class."""
    return cls in _foreach_supported_types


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
    torch._C._cuda_clearCublasWorkspaces()


# Dispatch keys

#: The key under which ``spare_key.py`` intercepts ops.
SPARE_KEY = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]
CPU_AUTOCAST = torch._C.DispatchKey.AutocastCPU


@contextmanager
def with_dispatch() -> Iterator[None]:
    """Inside ``plain_torch``, let a mode see ops again."""
    keys = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    excluded = excluded.remove(keys.Python).remove(keys.PythonTLSSnapshot)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


@contextmanager
def plain_torch() -> Iterator[None]:
    """Real kernels: no modes, interception, autocast or function transforms."""
    excluded = torch._C._dispatch_tls_local_exclude_set().add(SPARE_KEY).add(CPU_AUTOCAST)
    with (
        torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded),
        torch._C._DisableFuncTorch(),
        without_functions(),
        without_dispatch(),
    ):
        yield

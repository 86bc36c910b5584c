"""Which of torch's private names each feature of nbsize needs.

torch may drop or rename a private name in any release. Such a release should cost only the feature
that needs the name, so each name is declared for its feature, beside the code that uses it::

    _graph_task = TRACING.find("torch._C._current_graph_task_id")

    @SPARSE.uses("torch.Tensor", "_values _indices")
    def sparse_parts(tensor): ...

Neither form fails on import, and neither adds anything to a call. The code at a feature's entrance
calls ``require()``, which raises one ``ImportError`` for whatever is missing. A name that only some
releases have is not declared, and is tested for where it is used.
"""

import functools
import importlib
import inspect
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from nbsize.records.schema import abridged
from nbsize.version import __version__

OLDEST_TORCH, NEWEST_TORCH = "2.9", "2.16"

_Function = TypeVar("_Function")
#: The errors that ``require`` has raised inside ``reporting_missing_names``.
_complaints: ContextVar[list[str]] = ContextVar("complaints")


class Feature:
    def __init__(self, purpose: str) -> None:
        #: It completes "nbsize needs this name ...".
        self.purpose = purpose
        self.names: list[str] = []

    def find(self, name: str) -> Any:
        """The object with this dotted name or, if torch lacks it, a class that raises when called.

        A class can stand in an annotation, in ``isinstance`` and among the bases of another class.
        """
        self._declare(name)
        try:
            return _look_up(name)
        except ImportError:
            return type("Missing", (), {"__new__": lambda *args, **kwargs: self._refuse([name])})

    def uses(self, owner: str, names: str) -> Callable[[_Function], _Function]:
        """Declare members of a class or a module, without importing it yet. It wraps nothing."""
        for name in names.split():
            self._declare(f"{owner}.{name}")
        return lambda function: function

    @functools.cached_property
    def missing(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names) if not _exists(name)]

    def require(self) -> None:
        if self.missing:
            self._refuse(self.missing)

    def _declare(self, name: str) -> None:
        self.names.append(name)
        vars(self).pop("missing", None)

    def _refuse(self, missing: list[str]) -> None:
        message = (
            f"torch {torch.__version__} lacks {abridged(missing)}, which nbsize {__version__} "
            f"needs {self.purpose}. nbsize works with torch {OLDEST_TORCH} to {NEWEST_TORCH}. "
            "Install one of those or, for a later torch, upgrade nbsize."
        )
        _complaints.get([]).append(message)
        raise ImportError(message, name="torch")


READING = Feature("to read a model's layers and weights")
ISOLATION = Feature("to run a model's code without affecting your process")
TRACING = Feature('to trace a model (mode="weights" does not trace)')
GPU = Feature("to size a model for a GPU, or a model that names one")
GPU_ATTENTION = Feature("to size attention on a GPU")
CPU_CONVOLUTION = Feature("to size convolutions on the CPU")
SPARSE = Feature("for sparse tensors")
TORCHSCRIPT = Feature("for TorchScript modules and torch.ao's packed weights")
COMPILED = Feature("for models under torch.compile")
COMPILING = Feature("to size compiled code as compiled")
CUSTOM_OPS = Feature("for a custom op, to see whether it launches Triton kernels")
DATA_LOADERS = Feature("for a step that reads from a DataLoader's iterator")
GRAD_SCALER = Feature("for a step that uses a GradScaler")
CAPTURABLE = Feature("for optimizers with capturable=True")
LIVE = Feature("to list the tensors that are alive")
PROCESS_GROUPS = Feature("to size one rank of a distributed job")
DDP = Feature("for DistributedDataParallel")
ZERO = Feature("for ZeroRedundancyOptimizer")
DTENSOR = Feature("for DTensor, which tensor parallelism and FSDP2 use")
FSDP = Feature("for FSDP2")
PIPELINES = Feature("for pipeline parallelism")
RING_ATTENTION = Feature("for context parallelism")
#: Nothing requires it. On a torch that lacks one of its names, every block is traced.
STACKS = Feature("to trace only four blocks of a deep model")


@functools.cache
def private_op(name: str) -> Any:
    """An aten op such as ``_cudnn_rnn``. If torch lacks it, only the calls that reach it fail."""
    return Feature("for an operation that this model runs").find(f"torch.ops.aten.{name}")


@contextmanager
def reporting_missing_names() -> Iterator[None]:
    """If anything in this block missed a name, that error replaces the block's outcome.

    In the middle of a trace the error could otherwise be caught by the model's own code, be blamed
    on the model, or lead nbsize to try another input.
    """
    complaints = _complaints.get([])
    token = _complaints.set(complaints)
    try:
        yield
    except Exception:
        if not complaints:
            raise
    finally:
        _complaints.reset(token)
    if complaints:
        raise ImportError(complaints[0], name="torch") from None


def _look_up(name: str) -> Any:
    owner, _, member = name.rpartition(".")
    holder = _look_up(owner) if owner else None
    if hasattr(holder, member):
        return getattr(holder, member)
    if holder is None or "__path__" in getattr(holder, "__dict__", ()):
        return importlib.import_module(name)
    raise ImportError(name)


def _exists(name: str) -> bool:
    owner, _, member = name.rpartition(".")
    holder = None
    try:
        holder = _look_up(owner)
        _look_up(name)
    except ImportError:
        return isinstance(holder, type) and _sets_on_instances(holder, member)
    return True


def _sets_on_instances(cls: type, attribute: str) -> bool:
    """Whether the class's source assigns an attribute, or names it in a string.

    No instance is at hand to ask, and to set an attribute that torch has renamed raises nothing.
    The source is read, since Dynamo and other libraries replace constructors while they run.
    """
    members = (
        getattr(item, "__func__", item) for base in cls.__mro__ for item in vars(base).values()
    )
    files = {item.__code__.co_filename for item in members if inspect.isfunction(item)}
    sources = ["".join(linecache.getlines(path)) for path in files]
    if sources and not any(sources):
        # torch was installed without its sources, so there is no telling.
        return True
    assignment = re.compile(rf'\.{attribute}(: .+)? = |"{attribute}"')
    return any(map(assignment.search, sources))

"""DDP on a twin."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from nbsize.introspect import process_groups, torch_internals


class _Replica(nn.Module):
    """What DDP wraps, so that the twin keeps its own names and attributes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


def replicate(model: nn.Module, group: Any) -> None:
    """From now on a call of ``model`` goes through DDP."""
    with process_groups.without_device_check():
        replica = DistributedDataParallel(_Replica(model), process_group=group, init_sync=False)
    _answer_locally(replica)

    def through_ddp(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: replica(lambda: call(*args, **kwargs))

    torch_internals.wrap_call(model, through_ddp)
    vars(model).setdefault("no_sync", replica.no_sync)


def revive(replica: DistributedDataParallel, device: torch.device) -> None:
    """Give a copy of the user's DDP buckets of its own."""
    with process_groups.without_device_check():
        process_groups.rebuild_reducer(replica, device)
    _answer_locally(replica)


def _answer_locally(replica: DistributedDataParallel) -> None:
    replica.register_comm_hook(None, _as_it_is)
    process_groups.keep_first_buckets(replica)


def _as_it_is(state, bucket):  # type: ignore[no-untyped-def]
    """A fake group's all-reduce returns no bucket. DDP checks a hook's annotations, if any."""
    future: Any = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future

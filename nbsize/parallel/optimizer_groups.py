"""The parameter groups that an optimizer has while it steps on one rank.

They are changed only for the step, so that this works on an optimizer that the user's step has
built already, and its scheduler and ``zero_grad`` still see the groups that they know.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from nbsize.introspect import process_groups
from nbsize.introspect.patching import around_optimizer_steps
from nbsize.introspect.private_api import ZERO
from nbsize.parallel.world import FakeWorld

Groups = list[dict[str, Any]]


@contextmanager
def regrouped_in_steps(regroup: Callable[[Optimizer], Groups]) -> Iterator[None]:
    usual: dict[Optimizer, Groups] = {}

    def before(optimizer: Optimizer) -> None:
        usual[optimizer], optimizer.param_groups = optimizer.param_groups, regroup(optimizer)

    def after(optimizer: Optimizer) -> None:
        optimizer.param_groups = usual.pop(optimizer)

    with around_optimizer_steps(before, after):
        yield


def by_mesh(optimizer: Optimizer) -> Groups:
    """One ``foreach`` op cannot take both split and whole tensors, so a real job parts them too."""
    groups: Groups = []
    for group in optimizer.param_groups:
        parts = defaultdict(list)
        for parameter in group["params"]:
            parts[getattr(parameter, "device_mesh", None)].append(parameter)
        groups += (
            [group | {"params": part} for part in parts.values()] if len(parts) > 1 else [group]
        )
    return groups


def zero_share(
    world: FakeWorld, optimizer: Optimizer, *, rank: int | None, steps_one_at_a_time: bool
) -> Groups:
    """The parameters whose state ``ZeroRedundancyOptimizer`` gives to a rank.

    Without a ``rank``, it is the one that needs the most memory.
    """
    ZERO.require()
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def load(share: Groups) -> int:
        """Stepping one parameter at a time takes temporaries for the largest of them."""
        sizes = [item.numel() for group in share for item in group["params"] if item.requires_grad]
        return sum(sizes) + (max(sizes, default=0) if steps_one_at_a_time else 0)

    whole = [{"params": list(group["params"])} for group in optimizer.param_groups]
    # A parameter is never split, so any further ranks would get nothing.
    ranks = min(world.size, sum(len(group["params"]) for group in whole))
    zero = ZeroRedundancyOptimizer(whole, _Stateless, world.group(range(ranks)))
    shares = process_groups.partition_of(zero)
    if rank is not None and rank >= ranks:
        return [group | {"params": []} for group in optimizer.param_groups]
    share = max(shares, key=load) if rank is None else shares[rank]
    pairs = zip(optimizer.param_groups, share, strict=True)
    return [group | {"params": part["params"]} for group, part in pairs]


class _Stateless(Optimizer):
    def __init__(self, parameters: list[torch.Tensor]) -> None:
        super().__init__(parameters, {})

"""Whether an optimizer would do for the blocks that were left out what it does for the traced ones.

The weights of those blocks have no gradients, so it skips them.
"""

from itertools import pairwise
from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from nbsize.introspect.rehearsing import context
from nbsize.introspect.tensors import tensors_in

#: What their optimizers allocate for a parameter does not depend on the other parameters.
KNOWN_MODULES = ("torch.optim", "bitsandbytes.optim", "transformers.optimization")


def steps_each_apart(optimizer: Optimizer) -> bool:
    is_known = type(optimizer).__module__.startswith(KNOWN_MODULES)
    return is_known and not isinstance(optimizer, LBFGS) and not context.has_step_hooks(optimizer)


def steps_alike(optimizer: Optimizer, units: list[list[torch.Tensor]]) -> bool:
    """Whether it takes these units' weights in order and at regular intervals, with like options.

    Each unit may have groups of its own, as under layer-wise decay of the learning rate.
    """
    groups = optimizer.param_groups
    options = [_options(group) for group in groups]
    places = {
        id(parameter): (number, position)
        for number, group in enumerate(groups)
        for position, parameter in enumerate(group["params"])
    }
    for same_weight in zip(*units, strict=False):
        found = [places[id(item)] for item in same_weight if id(item) in places]
        strides = {(b[0] - a[0], b[1] - a[1]) for a, b in pairwise(found)}
        if len(found) not in (0, len(units)) or len(strides) > 1:
            return False
        if any(options[number] != options[found[0][0]] for number, _ in found):
            return False
    return True


def _options(group: dict[str, Any]) -> dict[str, Any]:
    """A rate decides memory only by being zero or not."""
    return {
        name: bool(value) if type(value) is float else id(value) if tensors_in(value) else value
        for name, value in group.items()
        if name != "params"
    }

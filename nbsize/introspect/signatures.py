"""What a module's forward takes."""

import inspect
from collections.abc import Mapping

from torch import nn

Parameters = Mapping[str, inspect.Parameter]


def parameters_of(model: nn.Module) -> Parameters:
    """Those of the forward, without ``self``."""
    return dict(list(inspect.signature(type(model).forward).parameters.items())[1:])


def is_required(name: str, accepted: Parameters) -> bool:
    return name in accepted and accepted[name].default is inspect.Parameter.empty

"""The modules that one call sizes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from nbsize.records.inventory import Shape


@dataclass(frozen=True)
class Subject:
    """What is sized: a model, and by name the other modules that its step uses."""

    model: nn.Module
    others: Mapping[str, nn.Module] = field(default_factory=dict)
    #: Where it is an altered copy: each object of the user's, with what has taken its place.
    replacements: Sequence[tuple[Any, Any]] = ()
    #: The sizes of the mesh that it is spread over already, if it is.
    mesh_shape: Shape = ()

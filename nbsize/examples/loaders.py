"""A ``DataLoader`` stands for its first batch."""

import copy
from typing import Any

from torch.utils.data import DataLoader


def without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The same loader, making its batches in the thread that asks for them."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
    return alone

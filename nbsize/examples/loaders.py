"""A ``DataLoader`` stands for its first batch."""

import copy
from typing import Any

from torch.utils.data import DataLoader

from nbsize.records.errors import one_line


def without_workers(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The same loader, making its batches in the thread that asks for them."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, persistent_workers=False, pin_memory=False, timeout=0)
    return alone


def first_batch(loader: DataLoader[Any]) -> Any:
    try:
        return next(iter(without_workers(loader)))
    except StopIteration:
        raise ValueError("The DataLoader has no batches.") from None
    except Exception as error:
        raise ValueError(f"The DataLoader failed: {one_line(error)}") from error

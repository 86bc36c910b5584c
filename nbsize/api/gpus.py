"""The table of known cards. It needs no torch."""

import pandas as pd

from nbsize.hardware.cards import CARDS, Card


def gpus() -> pd.DataFrame:
    """A row for each card that ``device=`` can name, with the sources of its figures.

    ``memory_bytes`` is the total that torch reports, and ``usable_bytes`` is what the CUDA context
    leaves of it. ``memory_borrowed_from`` and ``context_borrowed_from`` name the card that was
    measured, where no report was found for this one.
    """
    return pd.DataFrame(map(_row, CARDS)).convert_dtypes()


def _row(card: Card) -> dict[str, str | int | None]:
    context_bytes = card.hardware.context_bytes
    return {
        "name": card.name,
        "capability": "{}.{}".format(*card.capability),
        "multiprocessors": card.multiprocessors,
        "memory_bytes": card.memory.nbytes,
        "context_bytes": context_bytes,
        "usable_bytes": card.memory.nbytes - context_bytes,
        "memory_source": card.memory.address,
        "memory_borrowed_from": card.memory.borrowed_from,
        "context_source": card.context.address,
        "context_borrowed_from": card.context.borrowed_from,
    }

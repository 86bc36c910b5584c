"""What each further step leaves behind, and which layer holds it."""

from collections import Counter

from nbsize.records.trace import Allocation, Emptied, Free, Mark, Trace
from nbsize.records.units import round_up

_ROUNDS_COMPARED = 3


def was_there_before(allocation: Allocation) -> bool:
    """The next sample of a data set counts once a step reads it, but that step did not make it."""
    return allocation.op.name == "unregistered"


def growth_by_layer(trace: Trace, block_bytes: int = 1) -> Counter[str]:
    """Bytes per step, from the last rounds. Empty if nothing grew, when fewer rounds are run.

    An allocator that rounds up to ``block_bytes`` loses a whole block to each leaked scalar.
    """
    exact = _growth(trace, 1)
    if not exact or block_bytes == 1:
        return exact
    # Rounding would hide a tensor that grows within its block, so it only ever adds.
    return max(exact, _growth(trace, block_bytes), key=Counter.total)


def _growth(trace: Trace, block_bytes: int) -> Counter[str]:
    if trace.rounds() < _ROUNDS_COMPARED:
        return Counter()
    alive: dict[int, Allocation] = {}
    #: At the end of each round: its position, the bytes alive and the number of its steps.
    rounds: list[tuple[int, int, int]] = []
    holders: dict[int, str] = {}
    holder, steps = None, 0
    for position, event in enumerate(trace.events):
        if type(event) is Allocation:
            if position not in trace.on_host and not was_there_before(event):
                alive[position] = event._replace(nbytes=round_up(event.nbytes, block_bytes))
        elif type(event) is Free and holder is None:
            alive.pop(event.allocation, None)
        elif type(event) is Free and holder is not None:
            holders[event.allocation] = holder
        elif type(event) is Emptied:
            holder = event.layer
        elif type(event) is Mark and event.moment == "step":
            steps += 1
        elif type(event) is Mark and event.moment == "settled":
            rounds.append((position, sum(item.nbytes for item in alive.values()), steps))
            steps = 0
    (start, _, _), (end, before, _), (_, after, steps) = rounds[-_ROUNDS_COMPARED:]
    # What is merely replaced in each step dies in the next, so a leak is what has outlasted that.
    outlasting: Counter[str] = Counter()
    recent: Counter[str] = Counter()
    for position, allocation in alive.items():
        if position > start:
            tally = outlasting if position < end else recent
            tally[holders.get(position, allocation.layer)] += allocation.nbytes
    growth: Counter[str] = Counter()
    unexplained = max(after - before, 0)
    for layer, nbytes in [*outlasting.most_common(), *recent.most_common()]:
        share = min(nbytes, unexplained)
        unexplained -= share
        growth[layer] += -(-share // steps)
    return +growth

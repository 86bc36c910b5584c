"""Follows a snapshot's events, to learn when each allocation was alive.

A snapshot has the allocator's segments as they were when it was taken, and for each device the last
events before that. Memory from before the first event shows in one of two ways: as a free that no
event allocated, or as a block of a segment that no event allocated.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import Any

from nbsize.readers.snapshot.call_sites import SiteReader
from nbsize.records.gpu_history import GpuHistory, Refusal, Request, Site

Record = dict[str, Any]

#: Far above any GPU's memory.
_MOST_BYTES = 2**46
#: Memory is of no use to others until its free has completed. The others are for a history that
#: has no such events, as ``skip_actions`` can make it.
_FREES = ("free_completed", "free", "free_requested")
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
_UNTOLD = Site()
#: An event or a block has three keys or more, each with its value.
_LEAST_RECORD_BYTES = 16
_HARMLESS_RECORDS = 100_000


class MalformedSnapshot(Exception):
    pass


def histories_in(snapshot: Record, file_bytes: int) -> dict[int, GpuHistory]:
    _check_count(snapshot, file_bytes)
    segments: dict[int, list[Record]] = defaultdict(list)
    for segment in _records(snapshot["segments"], "segments"):
        segments[_number(segment, "device") if "device" in segment else 0].append(segment)
    traces = snapshot.get("device_traces", [])
    if not isinstance(traces, list):
        raise MalformedSnapshot("its device_traces are not a list")
    events = {device: _records(trace, "events") for device, trace in enumerate(traces)}
    histories = {
        device: _Replay(events.get(device, []), segments[device]).history
        for device in sorted(segments.keys() | events.keys())
    }
    return {device: item for device, item in histories.items() if item.requests or item.refusals}


def _check_count(snapshot: Record, file_bytes: int) -> None:
    """A pickle can name one object any number of times, and so be far longer than its file."""

    def listed(value: object) -> list[Any]:
        return value if isinstance(value, list) else []

    segments, traces = listed(snapshot["segments"]), listed(snapshot.get("device_traces"))
    blocks = (segment.get("blocks") for segment in segments if type(segment) is dict)
    count = sum(1 + len(listed(records)) for records in chain(traces, blocks))
    if count > max(file_bytes // _LEAST_RECORD_BYTES, _HARMLESS_RECORDS):
        raise MalformedSnapshot(f"it lists {count:,} entries in only {file_bytes:,} bytes")


class _Replay:
    def __init__(self, events: list[Record], segments: list[Record]) -> None:
        self.history = GpuHistory()
        self._sites = SiteReader()
        #: By address, the latest request there, and the stack of the event that made it.
        self._latest: dict[int, tuple[Request, object]] = {}
        self._frees_have_stacks = False
        self._follow(events, sum(_size(segment, "total_size") for segment in segments))
        self._find_older_blocks(segments)
        self._settle_stacks()
        self.history.script_folders = self._sites.script_folders
        _find_losses(self.history.requests)
        _find_survivals(self.history)
        if sum(item.nbytes for item in self.history.requests) >= 2**63:
            raise MalformedSnapshot("its sizes add up to more than any run allocates")

    def _follow(self, events: list[Record], reserved_at_end: int) -> None:
        history = self.history
        actions = [event.get("action") for event in events]
        if not all(type(action) is str for action in actions):
            raise MalformedSnapshot("an event has no action")
        free = next((name for name in _FREES if name in actions), None)
        changes = [
            _RESERVING[action] * _size(event, "size")
            for action, event in zip(actions, events, strict=True)
            if action in _RESERVING
        ]
        reserved = history.most_reserved_bytes = reserved_at_end - sum(changes)
        for action, event in zip(actions, events, strict=True):
            if action == "alloc":
                self._allocate(event)
            elif action == free:
                self._free(event)
            elif action in _RESERVING:
                reserved += _RESERVING[action] * event["size"]
                history.most_reserved_bytes = max(history.most_reserved_bytes, reserved)
            elif action == "oom":
                self._refuse(event, reserved)

    def _allocate(self, event: Record) -> None:
        history, address = self.history, _number(event, "addr")
        earlier = self._latest.get(address)
        if earlier and earlier[0].last_step is None:
            earlier[0].last_step = history.steps
            history.mismatches += 1
        history.steps += 1
        request = Request(_size(event, "size"), self._site(event), history.steps)
        history.requests.append(request)
        self._latest[address] = request, event.get("frames")

    def _free(self, event: Record) -> None:
        address = _number(event, "addr")
        if address not in self._latest:
            older = Request(_size(event, "size"), _UNTOLD, last_step=self.history.steps)
            self.history.requests.append(older)
            self._latest[address] = older, None
            return
        request, stack = self._latest[address]
        if request.last_step is not None:
            self.history.mismatches += 1
            return
        request.last_step = self.history.steps
        # Unless all contexts were recorded, a free repeats the stack of its allocation.
        if not self._frees_have_stacks and event.get("frames"):
            self._frees_have_stacks = self._site(event) != self._sites.read(stack)
        if request.site is self._sites.empty or request.site.phase == "backward":
            site = self._site(event)
            request.is_freed_by_backward = site is self._sites.empty or site.phase == "backward"

    def _refuse(self, event: Record, reserved: int) -> None:
        self.history.steps += 1
        # A request that fails may be of any size.
        nbytes = _number(event, "size")
        free = _size(event, "device_free") if "device_free" in event else None
        refusal = Refusal(self.history.steps, nbytes, self._site(event), reserved, free)
        self.history.refusals.append(refusal)

    def _find_older_blocks(self, segments: list[Record]) -> None:
        for address, block in _blocks_in_use(segments):
            if address not in self._latest:
                size = _size(block, "requested_size" if "requested_size" in block else "size")
                site = self._site(block) if block.get("frames") else _UNTOLD
                self.history.requests.append(Request(size, site))
            elif self._latest[address][0].last_step is not None:
                # A block that another stream still uses is in use after its free was requested.
                self.history.mismatches += block["state"] == "active_allocated"

    def _settle_stacks(self) -> None:
        """On a GPU backward has a thread of its own, where a stack of Python's frames is empty."""
        history, empty = self.history, self._sites.empty
        made = [item.site for item in history.requests if item.first_step]
        stackless = Site(phase="backward") if any(site is not empty for site in made) else _UNTOLD
        for request in history.requests:
            if request.site is empty:
                request.site = stackless
            if not self._frees_have_stacks:
                request.is_freed_by_backward = None
        history.refusals = [
            item._replace(site=stackless) if item.site is empty else item
            for item in history.refusals
        ]

    def _site(self, record: Record) -> Site:
        try:
            return self._sites.read(record.get("frames"))
        except (KeyError, TypeError):
            raise MalformedSnapshot("a stack is not a list of frames") from None


def _find_losses(requests: list[Request]) -> None:
    """As in a trace, what runs between a forward and its backward is the loss, whoever wrote it."""
    after_forward: list[Request] | None = None
    for request in requests:
        phase = request.site.phase
        if not request.first_step:
            continue
        if phase == "backward":
            for item in after_forward or ():
                item.site = item.site._replace(
                    phase="loss", category=item.site.category or "activation"
                )
        if phase is None or phase == "loss":
            if after_forward is not None:
                after_forward.append(request)
        else:
            after_forward = [] if phase == "forward" else None


def _find_survivals(history: GpuHistory) -> None:
    """torch records a failure before it raises, so only what follows tells if it was caught."""
    last_made = max((request.first_step for request in history.requests), default=0)
    history.refusals = [
        refusal._replace(was_survived=refusal.step < last_made) for refusal in history.refusals
    ]


def _blocks_in_use(segments: list[Record]) -> Iterator[tuple[int, Record]]:
    for segment in segments:
        address = _number(segment, "address")
        for block in _records(segment.get("blocks"), "blocks"):
            state = block.get("state")
            if type(state) is not str or not (state == "inactive" or state.startswith("active")):
                raise MalformedSnapshot("a block has no valid state")
            # Older releases leave a block's address to follow from those before it.
            address = _number(block, "address") if "address" in block else address
            if state != "inactive":
                yield address, block
            address += _size(block, "size")


def _records(value: object, what: str) -> list[Record]:
    if not isinstance(value, list) or not all(type(item) is dict for item in value):
        raise MalformedSnapshot(f"its {what} are not a list of dicts")
    return value


def _number(record: Record, key: str, most: int = 2**64) -> int:
    value = record.get(key)
    if type(value) is not int or not 0 <= value < most:
        raise MalformedSnapshot(f"an entry has no valid {key!r}")
    return value


def _size(record: Record, key: str) -> int:
    return _number(record, key, _MOST_BYTES)

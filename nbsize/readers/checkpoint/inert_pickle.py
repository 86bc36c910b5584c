"""Loads a pickle safely: it imports nothing, calls nothing, and bounds its memory.

``torch.load(weights_only=True)`` is as safe, but refuses a whole checkpoint over one ``Path`` or
``Namespace``. Sizing needs no object rebuilt, so every class and function that a pickle names
becomes an ``Inert`` placeholder that only records its arguments.

Python's unpickler also trusts the numbers that it reads. Told to remember an object under the
number 2^30, it first clears a table of twice that many, and it allocates a string's stated length
before it reads the string. So the opcodes are checked first. A large snapshot has tens of millions,
so a regular expression skips the harmless ones, and only the rest are checked in Python.
"""

import functools
import pickle
import pickletools
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, ClassVar, NamedTuple, Self

from nbsize.records.limits import MAX_PICKLE_BYTES, MAX_SNAPSHOT_BYTES, MAX_TENSORS

_CHUNK_BYTES = 2**20
#: More than any opcode that is read whole, which leaves out long strings.
_LOOKAHEAD_BYTES = 2**16
#: To remember an object under this number costs 16 MiB.
_HARMLESS_NUMBER = 2**20
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
#: By pickletools' code for an argument of varying length, the width of the length before it.
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
#: The last three would fetch real objects from ``copyreg``'s cache.
_LOOKED_AT = ("STOP", "FRAME", "LONG_BINPUT", "EXT1", "EXT2", "EXT4")
#: The opcodes that the regular expression steps over at a time.
_RUN = 2000
#: Each opcode without an argument can make an object of 200 bytes. Real data has few of them in a
#: row, and a stretch that was overwritten with one byte has nothing else.
_BARE_RUN_BYTES = _RUN * 5 // 4
_MOST_BARE_OPCODES = 2_000_000


class Bounds(NamedTuple):
    """The most that a pickle of some kind may have."""

    nbytes: int
    #: In one string, array or frame.
    item_bytes: int
    opcodes: int


#: A tensor takes about 40 opcodes.
CHECKPOINT = Bounds(MAX_PICKLE_BYTES, MAX_PICKLE_BYTES // 2, 50 * MAX_TENSORS)
SNAPSHOT = Bounds(MAX_SNAPSHOT_BYTES, 2**24, MAX_SNAPSHOT_BYTES // 2)


class Inert:
    """A call that a pickle asked for, with what it then put into the result."""

    #: Dotted name of the class or function.
    name: ClassVar[str] = ""
    args: tuple[Any, ...]
    items: dict[Any, Any]
    state: Any

    # Not `__init__`, which pickle skips for most classes.
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.args, self.items, self.state = args, kwargs, None
        return self

    def __call__(self, *args: Any) -> "Inert":
        return Inert(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)

    add = append


class Persistent(Inert):
    """Something stored outside the pickle. Its ``args`` are the id that was left in its place."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> type[Inert]:
        # A new class each time, because a pickle can set attributes on what it is handed.
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, identity: Any, /) -> Any:
        # Old files note a module's source code this way, in the place of its class.
        return identity[1] if identity[0] == "module" else Persistent(*identity)


def load(file: IO[bytes], bounds: Bounds = CHECKPOINT) -> Any:
    """The next pickle in ``file``, which must be seekable."""
    start = file.tell()
    _check_next(file, bounds)
    file.seek(start)
    return _Unpickler(file, encoding="utf-8", errors="replace").load()


def name_of(value: object) -> str:
    """The last word of the name of an ``Inert`` or of its class; empty for anything else."""
    cls = value if isinstance(value, type) else type(value)
    return cls.name.rpartition(".")[2] if issubclass(cls, Inert) else ""


def as_dict(value: object) -> dict[Any, Any]:
    """The items of a dict or of an ``Inert`` for one. Empty for anything else."""
    if not isinstance(value, Inert):
        return value if isinstance(value, dict) else {}
    if name_of(value) == "OrderedDict" and value.args:
        # As Python 2 wrote it.
        return dict(value.args[0])
    return value.items


def members(value: object) -> Iterator[tuple[Any, Any]]:
    """What a container or an ``Inert`` holds, each with its key or position."""
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif items := as_dict(value):
        yield from items.items()
    elif isinstance(value, Inert):
        yield from enumerate(value.args)
        if isinstance(value.state, dict | list | tuple):
            yield from members(value.state)
        else:
            yield "state", value.state


@functools.cache
def _harmless_run() -> re.Pattern[bytes]:
    def with_argument(width: int) -> bytes:
        codes = [
            code
            for code, opcode in _OPCODES.items()
            if opcode.name not in _LOOKED_AT and (opcode.arg.n if opcode.arg else 0) == width
        ]
        return b"[%s]" % re.escape(bytes(codes))

    def counted(padding: bytes) -> bytes:
        texts = (b"\\x%02x%s.{%d}" % (length, padding, length) for length in range(256))
        return b"(?:%s)" % b"|".join(texts)

    # The commonest come first.
    choices = [
        *(with_argument(width) + b"." * width for width in (1, 4, 0, 2, 8)),
        with_argument(pickletools.TAKEN_FROM_ARGUMENT1) + counted(b""),
        pickle.BINUNICODE + counted(rb"\x00\x00\x00"),
        # With a number under `_HARMLESS_NUMBER`.
        pickle.LONG_BINPUT + rb"..[\x00-\x0f]\x00",
    ]
    # Bounded, since each repeat is kept for backtracking. `*+` is unreliable before Python 3.11.5.
    return re.compile(b"(?:%s){0,%d}" % (b"|".join(choices), _RUN), re.DOTALL)


class _Window:
    """A stretch of a file. Positions count from where the pickle starts."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._data = b""
        self._start = 0

    def move_to(self, position: int) -> None:
        while self._start + len(self._data) < position + _LOOKAHEAD_BYTES:
            if not (more := self._file.read(_CHUNK_BYTES)):
                break
            dropped = min(position - self._start, len(self._data))
            self._data, self._start = self._data[dropped:] + more, self._start + dropped

    def read(self, position: int, count: int) -> bytes:
        found = self._data[position - self._start : position - self._start + count]
        if len(found) < count:
            raise pickle.UnpicklingError("pickle data was truncated")
        return found

    def number(self, position: int, width: int) -> int:
        return int.from_bytes(self.read(position, width), "little")

    def line(self, position: int) -> bytes:
        end = self._data.find(b"\n", position - self._start)
        if end < 0:
            raise pickle.UnpicklingError(f"the line at byte {position:,} has no end")
        return self._data[position - self._start : end + 1]

    def after_harmless(self, position: int, limit: int | None) -> int:
        end = len(self._data) if limit is None else limit - self._start
        match = _harmless_run().match(self._data, position - self._start, end)
        return max(position, self._start + match.end()) if match else position


def _check_next(file: IO[bytes], bounds: Bounds) -> None:
    """Raises ``UnpicklingError`` unless the next pickle is safe to load. It reads past its end."""
    window = _Window(file)
    position = opcodes = bare_opcodes = 0
    # The unpickler loses its place at an opcode that lies across the end of a frame.
    frame_end: int | None = None
    while True:
        window.move_to(position)
        run_bytes = window.after_harmless(position, frame_end) - position
        position += run_bytes
        # A run that something cut short has about one opcode in three bytes.
        opcodes += 1 + (_RUN if run_bytes >= _RUN else run_bytes // 3)
        bare_opcodes += _RUN if _RUN <= run_bytes < _BARE_RUN_BYTES else 0
        if opcodes > bounds.opcodes or bare_opcodes > _MOST_BARE_OPCODES:
            raise pickle.UnpicklingError(f"its first {position:,} bytes make too many objects")
        window.move_to(position)
        if position == frame_end:
            frame_end = None
        opcode = _OPCODES.get(window.number(position, 1))
        if opcode is None or opcode.name.startswith("EXT"):
            raise pickle.UnpicklingError(f"byte {position:,} is not an opcode that can be read")
        after = _after(opcode, window, position + 1)
        _check_length(position, after, bounds)
        if frame_end is not None and (after > frame_end or opcode.name == "FRAME"):
            raise pickle.UnpicklingError(f"the frame around byte {position:,} has the wrong length")
        if opcode.name == "STOP":
            if frame_end not in (None, after):
                raise pickle.UnpicklingError("the pickle ends before its last frame does")
            return
        if opcode.name == "FRAME":
            frame_end = after + window.number(position + 1, 8)
            _check_length(position, frame_end, bounds)
        elif opcode.name in ("PUT", "LONG_BINPUT"):
            _check_memo_number(opcode.name, window, position)
        position = after


def _check_length(start: int, end: int, bounds: Bounds) -> None:
    if end - start > bounds.item_bytes:
        raise pickle.UnpicklingError(f"byte {start:,} starts an item of {end - start:,} bytes")
    if end > bounds.nbytes:
        raise pickle.UnpicklingError(f"it is over the limit of {bounds.nbytes:,} bytes")


def _after(opcode: pickletools.OpcodeInfo, window: _Window, position: int) -> int:
    """Where the argument that starts at ``position`` ends."""
    width = opcode.arg.n if opcode.arg else 0
    if width in _LENGTH_BYTES:
        return position + _LENGTH_BYTES[width] + window.number(position, _LENGTH_BYTES[width])
    if width != pickletools.UP_TO_NEWLINE:
        return position + width
    for _ in range(2 if opcode.name in ("GLOBAL", "INST") else 1):
        position += len(window.line(position))
    return position


def _check_memo_number(name: str, window: _Window, position: int) -> None:
    """Objects are numbered in order, and each takes some bytes."""
    number = int(window.line(position + 1)) if name == "PUT" else window.number(position + 1, 4)
    if number > max(position, _HARMLESS_NUMBER):
        raise pickle.UnpicklingError(f"byte {position:,} gives an object the number {number:,}")

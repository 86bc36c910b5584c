"""What a twin gets in place of iterators, queues, open files and connections.

Using one of these uses it up or writes through it, so the twin never gets the real one.
"""

import ast
import dis
import gc
import inspect
import io
import itertools
import operator
import os
import queue
import re
import socket
import sys
import tempfile
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

from nbsize.guard.overlay import LARGEST_COPY
from nbsize.guard.state import refuse
from nbsize.introspect import data_loading

_Copy = Callable[[Any], Any]

#: A native object with one of these methods is an open file or database.
_MARKS_A_HANDLE = ("write", "writerow", "write_table", "executemany", "flush", "sync")
_WRITES = re.compile(
    r"(write|put|send|flush|sync|close|commit|rollback|release|truncate|resize|shutdown)\w*"
)
_PASS_A_BATCH = "Pass a batch as an input instead."


def stand_in(value: Any, copy: _Copy, closing: ExitStack) -> Any:
    """The twin's replacement for a file, a queue or a generator, and None for any other value.

    ``closing`` takes the files that are opened for the twin.
    """
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return _file(value, closing)
    if kind.__name__ == "_TemporaryFileWrapper":
        return _file(value.file, closing)
    if issubclass(kind, queue.Queue):
        return _QueueCopy(value, copy)
    if issubclass(kind, queue.SimpleQueue | socket.socket):
        return _Handle(value, may_read=False)
    if data_loading.is_loader_iterator(kind):
        return data_loading.restarted(value, copy)
    if kind is types.GeneratorType:
        return _restarted(value, copy)
    if str(kind.__module__).startswith("h5py._hl"):
        return _hdf5(value, copy, closing)
    return None


def native_stand_in(value: Any, copy: _Copy) -> Any:
    """The twin's replacement for a native object, whose state Python cannot read.

    The twin shares the object itself, unless using it would use it up or write something.
    """
    kind = type(value)
    methods = (getattr(kind, name, None) for name in _MARKS_A_HANDLE)
    if any(item is not None and not isinstance(item, types.FunctionType) for item in methods):
        return _Database(value) if hasattr(kind, "execute") else _Handle(value, may_read=True)
    if not issubclass(kind, Iterator):
        return value
    if kind.__module__ not in ("builtins", "itertools", "collections", "_collections"):
        return _Handle(value, may_read=False)
    # `zip`, `map`, `cycle` and the like tell pickle what they are made of.
    try:
        make, parts, *state = value.__reduce__()
    except TypeError:
        return _rebuilt(value, copy)
    if kind is enumerate:
        return Counting(parts[1], items=copy(parts[0]))
    if kind is itertools.count:
        return Counting(*parts)
    iterator = make(*copy(parts))
    if state and state[0] is not None:
        iterator.__setstate__(copy(state[0]))
    return iterator


def _rebuilt(iterator: Any, copy: _Copy) -> Any:
    """Since Python 3.14, itertools' iterators cannot be pickled. These four can still be read."""
    kind = type(iterator)
    # The first referent is the iterator's type.
    parts = gc.get_referents(iterator)[1:]
    if kind is itertools.count:
        with suppress(ValueError):
            return Counting(*ast.literal_eval(f"[{repr(iterator)[len('count(') : -1]}]"))
    if kind is itertools.cycle:
        # The items not yet seen, if any, and those seen. After a full lap, its place is hidden.
        return itertools.cycle(itertools.chain(*copy(parts)))
    if kind is itertools.chain:
        # The iterables not yet begun and the current one, until it is used up.
        later, *current = copy(parts) or [()]
        return itertools.chain(*current, itertools.chain.from_iterable(later))
    if kind is itertools.repeat:
        item, times = copy(parts[0]), operator.length_hint(iterator, sys.maxsize)
        return itertools.repeat(item, times)
    return _Handle(iterator, may_read=False)


def _restarted(generator: Any, copy: _Copy) -> Any:
    """Python cannot copy a generator, but its function can be called again on copies."""
    frame = generator.gi_frame
    if frame is None:
        return iter(())
    code, variables = frame.f_code, dict(frame.f_locals)
    arguments = inspect.getargs(code)
    names = [*arguments.args, *filter(None, arguments[1:]), *code.co_freevars]
    # Once it has assigned to an argument, what it was called with is lost.
    assigned = {
        item.argval
        for item in dis.get_instructions(code)
        if item.opname.startswith(("STORE_FAST", "STORE_DEREF"))
    }
    assigned = {name for item in assigned for name in (item if type(item) is tuple else [item])}
    has_started = inspect.getgeneratorstate(generator) != inspect.GEN_CREATED
    if not variables.keys() >= set(names) or (has_started and assigned & set(arguments.args)):
        return _Handle(generator, may_read=False)
    cells = tuple(types.CellType(variables[name]) for name in code.co_freevars)
    function = copy(types.FunctionType(code, frame.f_globals, code.co_name, None, cells))
    by_position, by_name = arguments.args[: code.co_argcount], arguments.args[code.co_argcount :]
    args = [*(variables[name] for name in by_position), *variables.get(arguments.varargs, ())]
    kwargs = {**{name: variables[name] for name in by_name}, **variables.get(arguments.varkw, {})}
    return function(*copy(args), **copy(kwargs))


def _file(file: Any, closing: ExitStack) -> Any:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if any(file is stream for stream in streams) or file.closed:
        return file
    is_text = isinstance(file, io.TextIOBase)
    if type(file) in (io.StringIO, io.BytesIO):
        copy = type(file)(file.getvalue())
    elif file.writable():
        return closing.enter_context(tempfile.TemporaryFile("w+" if is_text else "w+b"))
    else:
        binary = getattr(file, "buffer", file)
        raw = getattr(binary, "raw", binary)
        if not (
            isinstance(raw, io.FileIO) and isinstance(raw.name, str) and os.path.isfile(raw.name)
        ):
            return _Handle(file, may_read=False)
        encoding = file.encoding if is_text else None
        copy = closing.enter_context(open(raw.name, "r" if is_text else "rb", encoding=encoding))  # noqa: SIM115
    # A text file does not tell its position while it is being iterated over.
    with suppress(OSError):
        copy.seek(file.tell())
    return copy


def _hdf5(part: Any, copy: _Copy, closing: ExitStack) -> Any:
    """A file that is open for writing is copied into memory, and its parts are found in that."""
    h5py = sys.modules["h5py"]
    if not isinstance(part, h5py.HLObject) or not part or part.file.mode == "r":
        return part
    if part.file.id.get_filesize() > LARGEST_COPY:
        return _Handle(part, may_read=False)
    part.file.flush()
    file = closing.enter_context(h5py.File(io.BytesIO(part.file.id.get_file_image()), "r+"))
    return file if isinstance(part, h5py.File) else file[part.name]


class _QueueCopy(queue.Queue[Any]):
    """A queue with the real queue's items. It never waits, since no thread serves it."""

    def __init__(self, real: queue.Queue[Any], copy: _Copy) -> None:
        super().__init__(real.maxsize)
        for name in ("_put", "_get"):
            setattr(self, name, types.MethodType(getattr(type(real), name), self))
        with real.mutex:
            items = real.queue.copy()
            # A thread that waits would take each item at once.
            self._is_drained = bool(vars(real.not_empty).get("_waiters"))
        self.queue = copy(items)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        if not (self._is_drained or (self.full() and block)):
            super().put(item, block=False)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and self.empty():
            refuse("take an item from a queue that another thread fills", _PASS_A_BATCH)
        return super().get(block=False)

    def join(self) -> None:
        pass

    def task_done(self) -> None:
        pass


class _Handle:
    """Drops every write. A read goes to the real object if that leaves it as it was."""

    def __init__(self, real: Any, *, may_read: bool) -> None:
        self._real, self._may_read = real, may_read

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_real", "_may_read"):
            raise AttributeError(name)
        member = getattr(self._real, name)
        if not callable(member):
            return member
        if _WRITES.fullmatch(name):
            return lambda *args, **kwargs: self

        def read(*args: Any, **kwargs: Any) -> Any:
            if not self._may_read or kwargs.get("write"):
                self._refuse()
            return member(*args, **kwargs)

        return read

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __getitem__(self, key: Any) -> Any:
        return self._real[key] if self._may_read else self._refuse()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> NoReturn:
        self._refuse()

    def _refuse(self) -> NoReturn:
        advice = _PASS_A_BATCH if isinstance(self._real, Iterator | queue.SimpleQueue) else ""
        refuse(f"use a {type(self._real).__name__} that cannot be copied", advice)


class _Database(_Handle):
    """A connection and its cursors. Statements are dropped, and it has no tables."""

    description, rowcount, lastrowid = None, -1, None

    def __init__(self, real: Any) -> None:
        super().__init__(real, may_read=False)
        self._asks_for_tables = False

    def cursor(self) -> Self:
        return self

    def execute(self, statement: str, *parameters: Any) -> Self:
        self._asks_for_tables = "sqlite_master" in statement
        return self

    executemany = executescript = execute

    def fetchall(self, *size: Any) -> list[Any]:
        return [] if self._asks_for_tables else self._refuse()

    def fetchone(self) -> None:
        self.fetchall()

    fetchmany = fetchall


class Counting:
    """An iterator whose count is an attribute, which the search for the worst step can set."""

    def __init__(self, start: Any, step: Any = 1, items: Iterator[Any] | None = None) -> None:
        self.count, self._stride, self._items = start, step, items

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        result = self.count if self._items is None else (self.count, next(self._items))
        self.count += self._stride
        return result

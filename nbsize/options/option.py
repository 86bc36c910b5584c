"""What is said of an option, from which its check, flag, control, note and docs all follow."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from nbsize.records.notes import Scalar


@dataclass(frozen=True)
class Flag:
    """The option on the command line. Without a ``metavar`` it is a switch."""

    help: str
    metavar: str | None = None
    from_text: Callable[[str], Any] = str
    #: Whether it may be given several times, which makes a list.
    repeats: bool = False
    #: Where that is not the option's own name with hyphens.
    spelling: str | None = None


@dataclass(frozen=True)
class Control:
    """The option in the explorer."""

    kind: Literal["integer", "choice", "switch"]
    label: str
    tooltip: str
    choices: Iterable[str | int] = ()
    #: The choice that stands for leaving the option out.
    unset: str | None = None
    #: Whether a value may be an object with settings of its own, which no choice would keep.
    takes_objects: bool = False
    #: Whether it waits behind "More" until it is set.
    is_folded: bool = False


@dataclass(frozen=True)
class Option:
    #: ``parse(name, value)`` gives the checked value, or raises an error that names the option.
    parse: Callable[[str, Any], Any]
    #: The values that it takes, as Markdown for ``docs/reference/api.md``.
    values: str
    default: Any = None
    flag: Flag | None = None
    control: Control | None = None
    #: The value as a frame's notes record it. None leaves the option out of them.
    note: Callable[[Any], Scalar] | None = None
    #: Whether the note is blank where no training step was traced.
    only_in_training: bool = False
    #: Whether one value may have several parts, so that a sweep does not vary a tuple.
    has_parts: bool = False


def declare(*args: Any, **kwargs: Any) -> Any:
    """A field of ``Options``. It takes the arguments of ``Option``."""
    return dataclasses.field(metadata={"option": Option(*args, **kwargs)})

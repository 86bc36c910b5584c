"""Names as text: restoring them after ``read_csv``, making them safe, and shortening them."""

import itertools
import numbers
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from string import ascii_uppercase
from typing import Any

import pandas as pd

CSV_ADVICE = (
    "To keep names intact, read a CSV with "
    "dtype={'layer': str, 'parent': str}, keep_default_na=False, na_values=['']."
)
#: Text that a spreadsheet would run as a formula, with any apostrophes already in front of it.
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")

_ELLIPSIS = "…"

_Words = tuple[str, ...]

_LONGEST_MODEL_NAME = 16


def guard_formulas(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy for a CSV, with an apostrophe in front of text that starts like a formula."""
    guarded = frame.copy()
    for name in [name for name in frame.columns if isinstance(frame[name].dtype, pd.StringDtype)]:
        cells = frame[name].tolist()
        texts = [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in cells]
        guarded[name] = pd.array(texts, dtype="string")
    return guarded


def restore_names(frame: pd.DataFrame) -> None:
    """Turn the numbers in the frame's name columns back into names, in place.

    ``0.0`` was ``"0"`` or ``"0.0"``, which the depth settles. ``0.1`` may have been ``"0.10"``,
    which only a tensor's path can tell.
    """
    columns = [
        name
        for name in ("layer", "parent", "inputs", "shared_with")
        if name in frame and not isinstance(frame[name].dtype, pd.StringDtype)
    ]
    if not columns:
        return
    depths = frame["depth"].fillna(0).tolist() if "depth" in frame else [0] * len(frame)
    paths = frame["tensor"].tolist() if "tensor" in frame else [None] * len(frame)
    for column, levels_up in (("layer", 0), ("parent", 1)):
        if column in columns:
            cells = zip(frame[column].tolist(), depths, paths, strict=True)
            names = [_name(cell, depth - levels_up, path) for cell, depth, path in cells]
            frame[column] = pd.array(names, dtype="string")
    known = {float(name): name for name in frame["layer"].dropna() if _looks_numeric(name)}
    for column in {"inputs", "shared_with"}.intersection(columns):
        names = [known.get(cell) or _name(cell) for cell in frame[column].astype(object).tolist()]
        frame[column] = pd.array(names, dtype="string")


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey and ncdu refuses."""
    if text.isprintable():
        return text
    return "".join(
        letter.encode("unicode_escape").decode()
        if unicodedata.category(letter) in ("Cc", "Cs")
        else letter
        for letter in text
    )


def shortened(names: Iterable[str], length: int) -> dict[str, str]:
    """A label for each name. It is longer than ``length`` only where it must be to differ.

    Cutting at a fixed place would give ``layers.0.mlp.up_proj.base_layer`` and its siblings one
    label. So a name is split into words, and those that tell it from the others are the last to go.
    """
    words = {name: _words(name, max(length // 2, 1)) for name in names}
    followers: dict[_Words, set[_Words]] = defaultdict(set)
    for parts in words.values():
        for position in range(len(parts) + 1):
            followers[parts[:position]].add(parts[position : position + 1])

    labels = {}
    for name, parts in words.items():
        telling = {place for place in range(len(parts)) if len(followers[parts[:place]]) > 1}
        labels[name] = name if len(name) <= length else _label(parts, telling, length)
    uses = Counter(labels.values())
    return {name: label if uses[label] == 1 else name for name, label in labels.items()}


def short_model_names(names: Sequence[str]) -> dict[str, str]:
    """For the explorer's headers. Names that cannot be made short enough become A, B, C."""
    labels = shortened(names, _LONGEST_MODEL_NAME)
    if all(len(label) <= _LONGEST_MODEL_NAME for label in labels.values()):
        return labels
    return {name: _letter(position) for position, name in enumerate(names)}


def _name(cell: Any, depth: float = 0, tensor_path: object = None) -> str | None:
    if pd.isna(cell):
        return None
    if isinstance(cell, bool) or not isinstance(cell, numbers.Real):
        return str(cell)
    number = float(cell)
    if isinstance(tensor_path, str) and depth > 0:
        prefix = ".".join(tensor_path.split(".")[: int(depth)])
        if _looks_numeric(prefix) and float(prefix) == number:
            return prefix
    # At depth 2 a name has a dot, so 1.0 was "1.0" there and "1" anywhere else.
    return str(int(number)) if number.is_integer() and depth != 2 else str(number)


def _looks_numeric(name: str) -> bool:
    return name.replace(".", "", 1).isdecimal()


def _words(name: str, longest: int) -> _Words:
    """Each with the punctuation after it. A long one is split further, at underscores if it can."""
    piece = re.compile(rf"[^_]{{1,{longest}}}[_./, -]*|_+")
    words = []
    for word in re.findall(r"[^./\\, -]+[./\\, -]*|[./\\, -]+", name):
        words += [word] if len(word) <= longest + 1 else piece.findall(word)
    return tuple(words)


def _label(words: _Words, telling: set[int], length: int) -> str:
    """The telling words, and as many others as fit. The end of a path says most, so it is first."""
    kept = telling or {len(words) - 1}
    for places in (reversed(range(len(words))), reversed(range(max(kept))), range(len(words))):
        for place in places:
            if len(_joined(words, kept | {place})) > max(length, len(_joined(words, kept))):
                break
            kept = kept | {place}
    return _joined(words, kept)


def _joined(words: _Words, kept: set[int]) -> str:
    runs = itertools.groupby(range(len(words)), key=kept.__contains__)
    pieces = ("".join(words[p] for p in places) if keep else _ELLIPSIS for keep, places in runs)
    return re.sub(rf"[_./, -]+{_ELLIPSIS}", _ELLIPSIS, "".join(pieces))


def _letter(position: int) -> str:
    lap, index = divmod(position, len(ascii_uppercase))
    return ascii_uppercase[index] + (str(lap + 1) if lap else "")

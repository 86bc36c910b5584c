"""Shows the keywords behind a function's ``**options`` to ``help()``, IPython and editors.

Each keyword is declared once, as a ``Keyword``. The ``documented`` decorator lists them in the
function's ``__signature__`` and docstring. Editors do not run code, so ``make docs`` writes the
same signatures and docstrings to ``nbsize/__init__.pyi``.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Keyword:
    #: The type of its values, as Python source. It is text so that torch need not be imported.
    accepts: str
    #: A sentence or two. If the default is None, they also say what happens without a value.
    meaning: str
    #: ``...`` means that no value stands for leaving the keyword out.
    default: Any = None

    @property
    def annotation(self) -> str:
        return self.accepts if self.default is not None else f"{self.accepts} | None"


#: The meanings of the named parameters that several functions have.
_PARAMETERS = {
    "model": "A `torch.nn.Module` on any device (`meta` included), a Keras 3 model or a pipeline. "
    "Or a Hugging Face config, the path of a `config.json` or of a model's folder, or "
    '`"hf://org/name"`, from which nbsize builds the model without weights. Or a whole job: a '
    "Hugging Face Trainer, or a script from `nbsize.script`.",
    "inputs": "Example inputs for the model's `forward`, or a DataLoader. Without them or "
    "`input_size`, nbsize infers an input from the model's config or its first layers.",
    "kwargs": "Keyword arguments for the model's `forward`.",
    "memory": 'The budget, as bytes or as text such as `"24GiB"`. It defaults to the memory of the '
    "GPU that `device` names, and is capped at that. The name of a GPU here stands for `device`.",
    "cuda_context": 'The memory to allow for the CUDA context, such as `"500MiB"`. By default '
    "nbsize uses the figure in `nbsize.gpus()`.",
}
FORWARD_KWARGS = {"kwargs": Keyword("Mapping[str, Any]", _PARAMETERS["kwargs"])}

#: The explorer's traits that a user can set.
EXPLORER_SETTINGS = {
    "memory": Keyword(
        "float | str",
        'The budget to check the peaks against, such as `"24GiB"`, or for a frame a GPU such as '
        '`"T4"`. It defaults to the memory of the GPU that the model was sized for.',
    ),
    "view": Keyword(
        'Literal["tree", "folded", "flat", "type"]',
        "How the table arranges layers: as a tree, as a tree with repeated blocks merged, as a "
        "flat list, or by layer type.",
        "tree",
    ),
    "metric": Keyword(
        "str",
        'The column that sets the sizes in the icicle chart and the bars, such as `"train_bytes"`. '
        "By default the explorer picks one.",
        ...,
    ),
    "sort": Keyword(
        "str",
        'The column to sort by, `"layer"` for the name, or `"order"` for the order in the model. '
        "By default the table is sorted by `metric`.",
        "",
    ),
    "descending": Keyword("bool", "Whether the largest value comes first.", True),
    "filter": Keyword("str", "Show only layers whose name or type contains this text.", ""),
    "regex": Keyword("bool", "Whether `filter` is a JavaScript regular expression.", False),
    "columns": Keyword(
        "Sequence[str]", "The table's columns. By default the explorer picks them.", ()
    ),
    "root": Keyword("str", "Show only this layer and the layers inside it.", ""),
    "selection": Keyword("Sequence[str]", "The names of the rows to select.", ()),
    "chart": Keyword("str", 'The kind of chart to open, such as `"peak"` or `"by_type"`.', ""),
    "theme": Keyword(
        'Literal["auto", "light", "dark"]', 'The colours. `"auto"` follows the notebook.', "auto"
    ),
}

#: What any chart takes. ``CHARTS`` in ``report/charts/`` says which chart takes which.
CHART_OPTIONS = {
    "by": Keyword(
        "str", 'The column to draw, such as `"saved_bytes"`. Most charts default to weight memory.'
    ),
    "n": Keyword(
        "int", 'How many bars to name. The rest are summed in one bar called "other".', ...
    ),
    "budget": Keyword(
        "float | str",
        'Draw a line at this much memory, such as `"24GiB"`, or at a GPU\'s, such as `"T4"`, and '
        "say whether the model fits.",
    ),
    "cuda_context": Keyword("int | str", _PARAMETERS["cuda_context"]),
    "mode": Keyword("str", 'Whose stages to draw: those of `"train"` or of `"eval"`.'),
}


class _Source(str):
    """An annotation that a signature prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def documented(
    keywords: Mapping[str, Keyword], **meanings: str
) -> Callable[[_Function], _Function]:
    """Lists ``keywords`` in place of a function's ``**options``, and adds "Args" to its docstring.

    ``meanings`` explain the function's named parameters, where ``_PARAMETERS`` does not. The
    function is not wrapped, so it still checks its own options.
    """

    def decorate(function: _Function) -> _Function:
        signature = inspect.signature(function)
        named = [item for item in signature.parameters.values() if item.kind != item.VAR_KEYWORD]
        listed = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=keyword.default,
                annotation=_Source(keyword.annotation),
            )
            for name, keyword in keywords.items()
        ]
        function.__signature__ = signature.replace(parameters=named + listed)  # type: ignore[attr-defined]
        entries = [
            f"{'*' if item.kind == item.VAR_POSITIONAL else ''}{item.name}: "
            f"{(_PARAMETERS | meanings)[item.name]}"
            for item in named
            if item.name != "self"
        ]
        entries += [_entry(name, keyword) for name, keyword in keywords.items()]
        wrapper = textwrap.TextWrapper(
            88, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False
        )
        summary = inspect.cleandoc(function.__doc__ or "")
        function.__doc__ = "\n".join([summary, "", "Args:", *map(wrapper.fill, entries)])
        return function

    return decorate


def _entry(name: str, keyword: Keyword) -> str:
    # help() prints a signature as one very long line, so the type is repeated here.
    is_told = keyword.default not in (None, ..., "", ())
    default = f" Default: `{keyword.default!r}`.".replace("'", '"') if is_told else ""
    return f"{name} ({keyword.accepts}): {keyword.meaning}{default}"

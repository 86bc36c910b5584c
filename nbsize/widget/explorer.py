"""The explorer as a notebook widget."""

import secrets
from typing import Any

import anywidget
import ipywidgets  # type: ignore[import-untyped]
import pandas as pd
import traitlets
from IPython.display import DisplayHandle, display

from nbsize.records.errors import one_line, unknown_choice
from nbsize.records.units import parse_bytes
from nbsize.report import headline
from nbsize.widget import bundles
from nbsize.widget.explorer_data import ExplorerData
from nbsize.widget.stand_in import static_html, static_text

_VIEWS = ("tree", "folded", "flat", "type")
_THEMES = ("auto", "light", "dark")

#: The traits that a user may set, and that ``nbsize.show`` therefore takes as options.
SETTINGS = (
    "view",
    "metric",
    "sort",
    "descending",
    "filter",
    "regex",
    "columns",
    "root",
    "selection",
    "chart",
    "theme",
    "memory",
)


class Explorer(anywidget.AnyWidget):
    """A tree table, an icicle and charts for a layer, tensor or compare frame.

    With ``tensors``, a tensor frame of the same model, each layer opens onto its tensors.
    ``settings`` are initial values for the traits below, which follow what the user does in the
    browser and can be set, observed and linked.
    """

    view = traitlets.Unicode("tree", help="tree, folded, flat or type.").tag(sync=True)
    metric = traitlets.Unicode(help="The column that sizes the icicle and bars.").tag(sync=True)
    sort = traitlets.Unicode(help="A column, layer, or order. Empty: the metric.").tag(sync=True)
    descending = traitlets.Bool(True).tag(sync=True)
    filter = traitlets.Unicode(help="Text to find in paths and types.").tag(sync=True)
    regex = traitlets.Bool(False, help="Whether the filter is a JavaScript regex.").tag(sync=True)
    columns = traitlets.List(traitlets.Unicode(), help="Empty: the defaults.").tag(sync=True)
    root = traitlets.Unicode(help="The layer drilled into. Empty: the model.").tag(sync=True)
    selection = traitlets.List(traitlets.Unicode(), help="Names of selected rows.").tag(sync=True)
    chart = traitlets.Unicode(help="The kind of the open chart. Empty: none.").tag(sync=True)
    theme = traitlets.Unicode("auto", help="auto, light or dark.").tag(sync=True)
    memory = traitlets.Any(
        None, allow_none=True, help='A budget such as "24GiB". None: the card\'s.'
    )

    frame = traitlets.Instance(pd.DataFrame, read_only=True, help="The frame on show.")
    selected = traitlets.Instance(pd.DataFrame, read_only=True, help="Its selected rows.")

    _esm = bundles.read("widget.js")
    _css = bundles.read("notebook.css")
    _payload = traitlets.Bytes().tag(sync=True)
    _budget = traitlets.Int(None, allow_none=True).tag(sync=True)
    _vega_key = traitlets.Unicode().tag(sync=True)
    _stand_in_class = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, frame: pd.DataFrame, tensors: pd.DataFrame | None = None, **settings: Any
    ) -> None:
        unknown = [name for name in settings if name not in SETTINGS]
        if unknown:
            raise unknown_choice("setting", unknown[0], SETTINGS)
        #: The ipywidgets that re-trace the model, when ``nbsize.show`` was given one.
        self.controls: ipywidgets.Widget | None = None
        self._stand_ins: list[DisplayHandle] = []
        self._data = ExplorerData.of(frame, tensors)
        self.set_trait("frame", frame)
        super().__init__(
            **{"metric": self._data.table.metric, **settings},
            _payload=self._data.payload(),
            _vega_key=bundles.vega_key(),
            _stand_in_class=f"nbsize-static-{secrets.token_hex(6)}",
        )
        self.on_msg(self._answer)
        self._settle_budget()

    def update(self, frame: pd.DataFrame, tensors: pd.DataFrame | None = None) -> None:
        """Show another frame, keeping the view, the place and the selection."""
        self._data = ExplorerData.of(frame, tensors)
        with self.hold_sync():
            self._payload = self._data.payload()
            self._settle_budget()
            if self.metric not in self._data.table.metrics:
                self.metric = self._data.table.metric
        self.set_trait("frame", frame)
        self._select_rows()
        for handle in self._stand_ins:
            handle.update(self._stand_in(), raw=True)  # type: ignore[no-untyped-call]

    def close(self) -> None:
        """Remove the widget and its controls, which lets go of the model."""
        if controls := getattr(self, "controls", None):
            controls.close()
        super().close()

    def __repr__(self) -> str:
        return f"<Explorer of {static_text(self._data)}>"

    def _ipython_display_(self) -> None:
        """Display a static table, then the widget, which hides the table once it runs.

        They are separate outputs, because a notebook that has lost a widget's state shows nothing
        else of that widget's output.
        """
        if handle := display(self._stand_in(), raw=True, display_id=True):  # type: ignore[no-untyped-call]
            self._stand_ins.append(handle)
        bundle: Any
        if self.controls is None:
            bundle = super()._repr_mimebundle_()
        else:
            bundle = ipywidgets.VBox([self.controls, self])._repr_mimebundle_()
        data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
        # The static table stands in for it, so a viewer without widgets should add nothing.
        display({**data, "text/plain": ""}, metadata=metadata, raw=True)  # type: ignore[no-untyped-call]

    def _stand_in(self) -> dict[str, str]:
        return {
            "text/html": static_html(self._data, self._stand_in_class),
            "text/plain": static_text(self._data),
        }

    def _answer(self, _widget: object, request: dict[str, Any], _buffers: object) -> None:
        """Charts and Vega go as messages, so they never enter a notebook's saved state."""
        try:
            if request["want"] == "vega":
                answer = bundles.gzipped_vega()
            else:
                spec = self._data.chart_json(request["kind"], request["metric"], self._budget)
                answer = spec.encode()
        except Exception as error:
            # Raised here, it would reach only the log, and the browser would wait for ever.
            self.send({"id": request["id"], "error": one_line(error)})
        else:
            self.send({"id": request["id"]}, [answer])

    @traitlets.default("selected")
    def _selected_rows(self) -> pd.DataFrame:
        names = self._data.frame[self._data.table.key]
        return self.frame.loc[names.isin(self.selection).to_numpy(bool)]

    @traitlets.observe("selection")
    def _select_rows(self, _change: object = None) -> None:
        self.set_trait("selected", self._selected_rows())

    @traitlets.validate("memory")
    def _check_memory(self, proposal: traitlets.Bunch) -> Any:
        _bytes_or_none(proposal["value"])
        return proposal["value"]

    @traitlets.observe("memory")
    def _settle_budget(self, _change: object = None) -> None:
        given = _bytes_or_none(self.memory)
        self._budget = headline.card_memory(self._data.frame) if given is None else given

    @traitlets.validate("view", "metric", "sort", "chart", "theme")
    def _check_choice(self, proposal: traitlets.Bunch) -> Any:
        name, value = proposal["trait"].name, proposal["value"]
        choices = {
            "view": _VIEWS,
            "metric": self._data.table.metrics,
            "sort": ["layer", "order", *self._column_names()],
            "chart": self._data.chart_kinds,
            "theme": _THEMES,
        }[name]
        is_unset = value == "" and name in ("sort", "chart")
        if value not in choices and not is_unset:
            raise unknown_choice(name, value, choices)
        return value

    @traitlets.validate("columns")
    def _check_columns(self, proposal: traitlets.Bunch) -> list[str]:
        known = self._column_names()
        # The table always shows the layer, but it is natural to list it.
        columns = [name for name in proposal["value"] if name != self._data.table.key]
        for name in columns:
            if name not in known:
                raise unknown_choice("column", name, known)
        return columns

    def _column_names(self) -> list[str]:
        return [heading.name for heading in self._data.table.headings]


def _bytes_or_none(memory: Any) -> int | None:
    return None if memory in (None, "") else parse_bytes(memory)

"""The ipywidgets that trace a model again with other options."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets  # type: ignore[import-untyped]
import pandas as pd

from nbsize.options.declared import OPTIONS
from nbsize.options.option import Control
from nbsize.records import notes
from nbsize.records.errors import TraceError, one_line
from nbsize.records.units import format_bytes, parse_bytes
from nbsize.report import headline
from nbsize.widget.explorer import Explorer

#: From options and a budget, if there is one, to a layer frame and a tensor frame.
Retrace = Callable[[Mapping[str, Any], Any], tuple[pd.DataFrame, pd.DataFrame | None]]

_CONTROLS = {name: option.control for name, option in OPTIONS.items() if option.control}
_AS_GIVEN = "as given"
_FAILED = "nbsize-failed"


class Controls(ipywidgets.HBox):  # type: ignore[misc]
    """``batch_size``, ``precision``, ``optimizer``, ``device``, ``checkpointing`` and ``memory``.

    Each is an ordinary ipywidget. ``options`` are those of the trace on show: a control changes
    only its own, so the rest stay exactly as they were given.
    """

    def __init__(self, explorer: Explorer, retrace: Retrace, options: Mapping[str, Any]) -> None:
        self._explorer, self._retrace, self._given = explorer, retrace, dict(options)
        #: What is wrong with the trace's options and with the budget.
        self._problems = {"trace": "", "memory": ""}
        facts = notes.facts(explorer.frame)
        self._tracing = {
            name: _widget(control, options.get(name), facts.get(name))
            for name, control in _CONTROLS.items()
        }
        for name, widget in self._tracing.items():
            setattr(self, name, widget)
        self._initial = {name: widget.value for name, widget in self._tracing.items()}
        self.memory = ipywidgets.Text(
            _memory_text(explorer.memory),
            description="Memory budget",
            placeholder=_usual_budget(explorer.frame),
            continuous_update=False,
            tooltip="The memory free on the device, to hold the peaks against. Empty: the card's.",
        )
        self.status = ipywidgets.Label().add_class("nbsize-status")
        switches = [self._tracing[name] for name in _CONTROLS if _CONTROLS[name].kind == "switch"]
        boxes = [widget for widget in self._tracing.values() if widget not in switches]
        super().__init__([*boxes, self.memory, *switches, self.status])
        self.add_class("nbsize-controls")

        for control in self._tracing.values():
            control.observe(self._trace, "value")
        self.memory.observe(self._set_budget, "value")
        explorer.observe(self._show_budget, "memory")

    def close(self) -> None:
        for child in self.children:
            child.close()
        # The box that displayed the controls still refers to them, and the model may be large.
        self.__dict__.pop("_retrace", None)
        self._given = {}
        super().close()

    def _options(self) -> dict[str, Any]:
        changed = {
            name: None if widget.value == _CONTROLS[name].unset else widget.value
            for name, widget in self._tracing.items()
            if widget.value != self._initial[name]
        }
        return self._given | changed

    def _trace(self, _change: object) -> None:
        self._show_status("Tracing...", failed=False)
        try:
            self._explorer.update(*self._retrace(self._options(), self._explorer.memory))
        except Exception as error:
            # The model's own code runs here, and a callback's traceback reaches only the log.
            cause = str(error) if isinstance(error, TraceError | ValueError) else one_line(error)
            self._report("trace", f"{cause} The figures below are from the last trace that worked.")
        else:
            self.memory.placeholder = _usual_budget(self._explorer.frame)
            self._report("trace", "")

    def _set_budget(self, _change: object) -> None:
        try:
            self._explorer.memory = self.memory.value.strip() or None
        except ValueError as error:
            self._report("memory", str(error))
        else:
            self._report("memory", "")

    def _show_budget(self, _change: object) -> None:
        memory = self._explorer.memory
        self.memory.value = _memory_text(memory)
        budget = parse_bytes(memory) if memory else headline.card_memory(self._explorer.frame)
        if budget and headline.hangs_on_the_allocator(self._explorer.frame, budget):
            self._trace(None)

    def _report(self, topic: str, problem: str) -> None:
        self._problems[topic] = problem
        text = " ".join(filter(None, self._problems.values()))
        self._show_status(text, failed=bool(text))

    def _show_status(self, text: str, *, failed: bool) -> None:
        self.status.value = text
        if failed:
            self.status.add_class(_FAILED)
        else:
            self.status.remove_class(_FAILED)


def _widget(control: Control, given: Any, traced: notes.Scalar) -> ipywidgets.ValueWidget:
    """``given`` is the option as the user passed it, and ``traced`` as the frame records it."""
    shared = {"description": control.label, "tooltip": control.tooltip}
    if control.kind == "integer":
        return ipywidgets.IntText(traced or 0, disabled=not traced, **shared)
    if control.kind == "switch":
        return ipywidgets.Checkbox(bool(given), indent=False, **shared)
    choices = [control.unset, *control.choices] if control.unset else list(control.choices)
    if control.takes_objects and given is not None:
        current = given if isinstance(given, str) else _AS_GIVEN
    else:
        current = str(traced or choices[0])
    # A current value that is none of the usual choices becomes one more.
    value = next((choice for choice in choices if choice.lower() == current.lower()), current)
    return ipywidgets.Dropdown(
        options=list(dict.fromkeys([*choices, value])), value=value, **shared
    )


def _usual_budget(frame: pd.DataFrame) -> str:
    memory = headline.card_memory(frame)
    return f"Card: {format_bytes(memory)}" if memory else "e.g. 24GiB"


def _memory_text(memory: float | str | None) -> str:
    if memory is None or isinstance(memory, str):
        return memory or ""
    return f"{int(memory)}B"

"""A diffusers pipeline, as one module whose children are the pipeline's models.

A pipeline's own call needs a prompt, a tokenizer and a scheduler, which a config does not give. So
unless the user passes a step, each model is called once, in turn, on its usual input. The peak is
then all the weights and the most that any one model needs, as it is in the pipeline.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbsize.examples.example import Example
from nbsize.examples.first_layer import float_dtype
from nbsize.introspect import torch_internals
from nbsize.libraries import declared_inputs
from nbsize.libraries.built import Remarks
from nbsize.options.declared import Options
from nbsize.readers.source import Source
from nbsize.records.errors import CannotTrain
from nbsize.records.trace import Multiple

#: These components check the finished image, and take inputs that their configs do not describe.
_NOT_CALLED = ("safety_checker", "watermarker")
_ADVICE = "Size one of its components, or pass step= to say how they are used."
_IN_TURN = (
    "Each component is called once, in turn, on a typical input. The figures leave out offloading, "
    "tiling and classifier-free guidance, which may double the denoiser's batch."
)


class PipelineModule(nn.Module):
    #: The user's pipeline object, to pass to their step. None if it was built from configs.
    pipeline: Any

    def forward(self, **inputs: Any) -> None:
        """An input is named after its component and its argument, as in ``unet.sample``."""
        if torch.is_grad_enabled():
            raise CannotTrain(f"A pipeline has no training step. {_ADVICE}")
        if not inputs:
            raise TypeError("The pipeline's components have no inputs.")
        calls: dict[str, dict[str, Any]] = {}
        for key, value in inputs.items():
            name, _, argument = key.partition(".")
            calls.setdefault(name, {})[argument] = value
        components = dict(torch_internals.own_children(self))
        for name, arguments in calls.items():
            positional = [arguments.pop(key) for key in list(arguments) if key.isdigit()]
            components[name](*positional, **arguments)

    # With no parameters in its signature, nbsize does not guess inputs from the first layers.
    forward.__signature__ = inspect.signature(lambda self: None)  # type: ignore[attr-defined]


class PipelineSource(Source):
    def __init__(
        self,
        class_name: str,
        components: Mapping[str, nn.Module],
        pipeline: Any = None,
        remarks: Remarks | None = None,
    ) -> None:
        root = type(class_name, (PipelineModule,), {"__module__": __name__})()
        torch_internals.set_members(root, components, {})
        root.pipeline = pipeline
        root.training = any(item.training for item in components.values())
        super().__init__(root)
        self._remarks = remarks or {}
        self._has_step = False
        self._called = {name: item for name, item in components.items() if name not in _NOT_CALLED}
        unknown = [name for name, item in self._called.items() if not _usual_inputs(item, None)]
        if unknown:
            self.why_no_forward = f"No usual input is known for {', '.join(unknown)}. {_ADVICE}"

    @classmethod
    def of_object(cls, pipeline: Any) -> "PipelineSource":
        components = {
            name: item for name, item in pipeline.components.items() if isinstance(item, nn.Module)
        }
        if not components:
            raise ValueError(f"This {type(pipeline).__name__} holds no torch model.")
        return cls(type(pipeline).__name__, components, pipeline)

    def adapt_options(self, options: Options) -> Options:
        if options.step is None and options.input_size is not None:
            raise ValueError(f"input_size does not apply to a pipeline. {_ADVICE}")
        self._has_step = options.step is not None
        return options

    def adapt_inputs(self, inputs: Any) -> Any:
        if any(inputs) and not self._has_step:
            raise ValueError(f"Example inputs do not apply to a pipeline. {_ADVICE}")
        return inputs

    def assumptions(self, options: Options) -> Remarks:
        is_ours = options.step is None and options.mode != "weights" and not self.why_no_forward
        return self._remarks | ({_IN_TURN: Multiple(1)} if is_ours else {})

    def declared_examples(self, options: Options, dtype: torch.dtype) -> Iterator[Example]:
        if options.step is not None:
            return
        choices = {name: _usual_inputs(item, options) for name, item in self._called.items()}
        # First each component's likeliest input. Then the alternatives, one component at a time.
        first = {name: examples[0] for name, examples in choices.items()}
        yield _joined(first, options)
        for name, examples in choices.items():
            for example in examples[1:]:
                yield _joined(first | {name: example}, options)


def _usual_inputs(component: nn.Module, options: Options | None) -> list[Example]:
    dtype = (options and options.weight_dtype) or float_dtype(component)
    batch_size = options.batch_size if options else None
    found = declared_inputs.examples(Source(component).unwrapped, batch_size, 0, dtype)
    # `dummy_inputs` are a few tokens for any model, and say nothing of its usual size.
    readable = declared_inputs.while_readable(found)
    return [item for item in readable if "dummy_inputs" not in item.origin]


def _joined(examples: Mapping[str, Example], options: Options) -> Example:
    inputs = {
        f"{name}.{key}": value
        for name, example in examples.items()
        for key, value in (*enumerate(example.args), *example.kwargs.items())
    }
    remarks = tuple(remark for example in examples.values() for remark in example.remarks)
    origin = "from the components' configs"
    return Example((), inputs, {}, origin, options.batch_size or 1, remarks=remarks)

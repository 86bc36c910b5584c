"""The workload of ``generate=``: the model's own ``generate()``, from the prompt to the last token.

Each token is a whole forward, so thousands of them cannot be traced. But between the first tokens
and the last, memory only grows. So a long run is two calls. The first is stopped just after the
prompt. The second starts from a prompt that is almost as long as the final text, so that the model
builds its own cache at that length, and only what is left of that, and the last token, counts.
"""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nbsize.inputs.example import Example, InputSpec
from nbsize.introspect.tensors import logical_bytes, members, tensors_in
from nbsize.libraries.transformers import decoder_cache
from nbsize.libraries.transformers.generating import GenerateCall, generator_in
from nbsize.options.declared import Options
from nbsize.workload.runner import Run, Workload

#: The first call takes the prompt and one token after it, which a sliding cache needs to shrink.
_FIRST_TOKENS = 2
#: The second takes those two again, uncounted, and then the last.
_LAST_TOKENS = _FIRST_TOKENS + 1

SKIPPED = "Only the prompt and the last token were traced, since memory only grows between them."
STALE_SEGMENTS = (
    "reserved_bytes is unknown: a growing cache leaves old segments behind until the card is full. "
    "They are given back when needed, and expandable segments prevent it."
)
UNCOMPILED_CACHE = "transformers would compile the steps of a static cache, which is not modelled."


class _Enough(Exception):
    pass


def generation(example: Example, options: Options) -> tuple[Workload, Example]:
    """The example loses what was assumed for a decoder, whose input ``generate()`` makes."""
    kwargs = {
        name: value
        for name, value in example.kwargs.items()
        if not (name.startswith("decoder_") and isinstance(value, InputSpec))
        or name in (options.input_size or ())
    }
    workload = Workload("inference", _generate, options.generate, trusts_first_round="always")
    return workload, dataclasses.replace(example, kwargs=kwargs)


def _generate(run: Run) -> Any:
    run.backend.start_step()
    args, kwargs = run.inputs()
    model: Any = run.twin
    generator = generator_in(model)
    with torch.no_grad(), run.autocast(), run.backend.calling_model("generate()"):
        if generator is None:
            return model.generate(*args, **kwargs, **run.state)
        call = GenerateCall(generator, args, kwargs, run.state)
        return _Generation(run, generator, call).to_the_end()


class _Generation:
    def __init__(self, run: Run, generator: Any, call: GenerateCall) -> None:
        self._run, self._call = run, call
        self._caches: list[Any] = []
        #: The rows and the vocabulary of the logits, and how long the text was at its first token.
        self._scores_shape: tuple[int, ...] = ()
        self._first_length = 0
        generator.register_forward_hook(self._note_output)

    def to_the_end(self) -> dict[str, Any]:
        """Returns the cache under a name by which it is known for one."""
        backend, call, tokens = self._run.backend, self._call, self._call.new_tokens
        if "static" in str(call.setting("cache_implementation")) and backend.hardware.is_gpu:
            backend.assume(UNCOMPILED_CACHE)
        skipped = tokens - _LAST_TOKENS
        if backend.can_skip and call.can_be_lengthened and skipped > _FIRST_TOKENS:
            result = self._skip(tokens, skipped)
        else:
            result = self._take(tokens, lambda count: backend.start_decoding())
        return {"result": result, "kv_cache": self._caches}

    def _skip(self, tokens: int, skipped: int) -> Any:
        backend, call = self._run.backend, self._call
        sizes = []

        def stop_early(count: int) -> None:
            backend.start_decoding()
            sizes.append(logical_bytes(*tensors_in(self._caches)))
            if count == _FIRST_TOKENS:
                raise _Enough

        with suppress(_Enough):
            self._take(tokens, stop_early)
        # A recurrent model's state is the same at any length, and is slow to build at a great one.
        is_recurrent = 0 < sizes[0] == sizes[-1] and decoder_cache.is_recurrent(self._caches)
        self._caches = []
        backend.assume(SKIPPED)
        if backend.hardware.is_gpu and not backend.hardware.allocator.is_expandable:
            backend.assume(STALE_SEGMENTS)
        backend.start_skipping()
        longer = call.lengthened(0 if is_recurrent else skipped, self._first_length - 1)
        rows, vocabulary = self._scores_shape
        # What the skipped tokens would have left, where the longer prompt does not.
        standing_in = [
            torch.empty(call.kept_scores(), skipped, rows, vocabulary, dtype=torch.float32),
            torch.empty(rows, skipped if is_recurrent else 0, dtype=torch.long),
        ]

        def count_from_here(count: int) -> None:
            if count == _FIRST_TOKENS:
                # A real run has only the short prompt beside the text that it builds.
                backend.stop_skipping(left_out=tensors_in(longer))

        return self._take(_LAST_TOKENS, count_from_here, longer), standing_in

    def _take(
        self, tokens: int, after_token: Callable[[int], None], changed: dict[str, Any] | None = None
    ) -> Any:
        count = 0

        def never_stop(ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            nonlocal count
            count += 1
            self._first_length = self._first_length or ids.shape[1]
            after_token(count)
            return ids.new_zeros(len(ids), dtype=torch.bool)

        ours = {"max_new_tokens": tokens, "stopping_criteria": [never_stop]}
        model: Any = self._run.twin
        return model.generate(**self._call.keywords | (changed or {}) | ours)

    def _note_output(self, module: Any, args: Any, output: Any) -> None:
        latest = [item for key, item in members(output) if decoder_cache.is_cache(key, item)]
        self._caches = self._caches[-1:] + latest if self._call.is_guided else latest
        self._scores_shape = len(output.logits), output.logits.shape[-1]

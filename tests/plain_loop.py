"""Real peaks from the loops that a user would write. Nothing here may import nbsize.

The model is run and trained in place, so take nbsize's prediction first.
"""

import functools
import gc
from collections.abc import Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils.checkpoint import checkpoint

OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
#: Precision: the dtype of weights and inputs, and that of autocast.
PRECISIONS = {
    "32-true": (None, None),
    "bf16-true": (torch.bfloat16, None),
    "16-true": (torch.float16, None),
    "bf16-mixed": (None, torch.bfloat16),
    "16-mixed": (None, torch.float16),
}


class Peak(NamedTuple):
    allocated: int
    reserved: int | None = None


@contextmanager
def _memory_events():
    """Gives a list that holds the profiler's events, in order, once the block has ended."""
    events = []
    # Garbage from an earlier measurement would be subtracted from this one if it were collected
    # now. Freezing it is instant, while collecting it scans every library that has been imported.
    gc.collect(1)
    gc.freeze()
    try:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield events
    finally:
        gc.unfreeze()
    events += sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def _after_collecting_if_large(peak):
    """Keeps a series of large models from piling up as uncollected garbage."""
    if peak > 2**27:
        gc.collect()
    return peak


def allocator_peak(work):
    """The most that ``work`` has allocated at once on the CPU, by the profiler's memory events."""
    with _memory_events() as events:
        work()
    sizes = [event.nbytes() for event in events if event.name() == "[memory]"]
    return _after_collecting_if_large(int(np.cumsum([0, *sizes]).max()))


def held_bytes(*tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages.values())


class Loop:
    """A model and its input tensors, moved to a device and cast to a precision."""

    def __init__(self, model, args=(), kwargs=None, *, device="cpu", precision="32-true"):
        dtype, self.autocast_dtype = PRECISIONS[precision]

        def moved(tensor):
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        self.device = device
        self.model = model.to(device, dtype)
        self.args = [moved(tensor) for tensor in args]
        self.kwargs = {name: moved(tensor) for name, tensor in (kwargs or {}).items()}

    def inference_peak(self):
        def infer():
            with torch.no_grad(), self._autocast():
                self.model(*self.args, **self.kwargs)

        self.model.eval()
        return self._peak(infer)

    def train_peak(self, optimizer="adamw", accumulation_steps=1, checkpointed=(), steps=2):
        """Two steps or more, since only the second has the optimizer's state throughout.

        ``checkpointed`` is the types of the modules to recompute in backward.
        """

        def train():
            trainable = [item for item in self.model.parameters() if item.requires_grad]
            stepper = OPTIMIZERS.get(optimizer, optimizer)(trainable)
            for _ in range(steps):
                for batch in range(1, accumulation_steps + 1):
                    with self._autocast():
                        output = self.model(*self.args, **self.kwargs)
                        loss = _loss(output)
                    loss.backward()
                    if batch == accumulation_steps:
                        stepper.step()
                        stepper.zero_grad()
                    del output, loss

        for module in self.model.modules():
            if isinstance(module, checkpointed):
                module.forward = functools.partial(checkpoint, module.forward, use_reentrant=False)
        self.model.train()
        return self._peak(train)

    def _autocast(self):
        dtype = self.autocast_dtype
        return torch.autocast(self.device, dtype, enabled=dtype is not None)

    def _peak(self, work):
        if self.device == "cuda":
            return _cuda_peak(work)
        weights = [*self.model.parameters(), *self.model.buffers()]
        return Peak(held_bytes(*weights, *self.args, *self.kwargs.values()) + allocator_peak(work))


def _loss(output):
    if not isinstance(output, Mapping):
        return output.sum()
    if "loss" in output:
        return output["loss"]
    return functools.reduce(torch.add, [tensor.sum() for tensor in output.values()])


def _cuda_peak(work):
    """All that this process holds on the GPU, so nothing but the model and inputs may be there."""
    gc.collect()
    # Inference would otherwise be charged for the workspace of an earlier backward.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work()
    torch.cuda.synchronize()
    return Peak(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def real_train_peak(model, inputs, make_optimizer=torch.optim.AdamW, steps=2):
    return Loop(model, [inputs]).train_peak(make_optimizer, steps=steps).allocated


def real_inference_peak(model, inputs):
    return Loop(model, [inputs]).inference_peak().allocated


def loop_peak(prepare, steps=3):
    """The CPU's peak over several calls of what ``prepare()`` returns, with all that it made."""
    with _memory_events() as events:
        step = prepare()
        with record_function("loop"):
            for _ in range(steps):
                step()
    live, peak, has_begun = 0, 0, False
    for event in events:
        has_begun = has_begun or event.name() == "loop"
        live += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, live) if has_begun else 0
    return _after_collecting_if_large(peak)

"""``nbsize.allocations``."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.analysis.allocation_frames import allocation_frame, why_unknown
from nbsize.analysis.snapshot_frames import RealRun
from nbsize.api.snapshots import snapshot_frame
from nbsize.readers.snapshot import as_snapshot


def allocations(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """A row per allocation alive at the peak, largest first, with the line that made it.

    It takes the arguments of ``frame``. The peak is that of a training step, or of an inference
    pass with ``mode="eval"``, and ``bytes`` adds up to it.

    In place of a model it takes the path of a file from ``torch.cuda.memory._dump_snapshot``, and
    then only ``device``, to choose among that file's GPUs.
    """
    if path := as_snapshot(model):
        return snapshot_frame(RealRun.allocations, path, inputs, kwargs, options)
    # Imported here, so that reading a snapshot does not wait for torch.
    from nbsize.options.declared import parse_for_one_pass
    from nbsize.run.session import Session

    parsed = parse_for_one_pass(options)
    sizing = Session(model, inputs, kwargs).size(parsed)
    frame = allocation_frame(sizing.footprints[sizing.required_pass()])
    return sizing.annotate(frame, reasons=why_unknown(frame))

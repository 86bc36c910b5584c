"""``nbsize.timeline``."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbsize.analysis.live_bytes import timeline_frame
from nbsize.analysis.snapshot_frames import RealRun
from nbsize.api.snapshots import snapshot_frame
from nbsize.readers.snapshot import as_snapshot


def timeline(
    model: object, /, *inputs: Any, kwargs: Mapping[str, Any] | None = None, **options: Any
) -> pd.DataFrame:
    """Live bytes by category through a training step, or an inference pass with ``mode="eval"``.

    It takes the arguments of ``frame``. There is a row per op that allocates, so the row with the
    largest ``live_bytes`` names the phase, layer, op and line of the peak.

    Like ``allocations``, it also takes the path of a memory snapshot.
    """
    if path := as_snapshot(model):
        return snapshot_frame(RealRun.timeline, path, inputs, kwargs, options)
    # Imported here, so that reading a snapshot does not wait for torch.
    from nbsize.options.declared import parse_for_one_pass
    from nbsize.run.session import Session

    parsed = parse_for_one_pass(options)
    sizing = Session(model, inputs, kwargs).size(parsed)
    timeline = timeline_frame(sizing.footprints[sizing.required_pass()], sizing.demand().need())
    return sizing.annotate(timeline)

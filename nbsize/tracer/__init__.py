"""Running torch code on tensors that have no memory, and recording what it would allocate.

``capture`` is the entry to this folder.
"""

from nbsize.tracer.capturing import Capture, Recording, capture

__all__ = ["Capture", "Recording", "capture"]

from nbsize.analysis.pass_frames import allocation_frame, lifetimes_frame, why_unknown

__all__ = ["allocation_frame", "lifetimes_frame", "why_unknown"]

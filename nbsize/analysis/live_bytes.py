from nbsize.analysis.pass_frames import timeline_frame

__all__ = ["timeline_frame"]

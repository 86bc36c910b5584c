"""Sums, verdicts, charts and exports of frames. Nothing here imports torch.

``frames.normalized`` recognises and checks a frame, and the other modules take its result.
"""

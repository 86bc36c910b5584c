from nbsize.report.hierarchy import Pattern, in_range

__all__ = ["Pattern", "in_range"]

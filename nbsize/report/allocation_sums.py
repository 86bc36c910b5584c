from nbsize.report.aggregate import allocations_by as grouped

__all__ = ["grouped"]

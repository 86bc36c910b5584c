from nbsize.report.charts import CHARTS

__all__ = ["CHARTS"]

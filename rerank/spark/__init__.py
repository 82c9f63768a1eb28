"""Re-ranking on Spark, for candidates that do not fit one machine. Needs the extra `spark`."""

from rerank.extras import import_optional

import_optional("pyspark", "spark")

from rerank.spark.driver import SparkResult, diversify, diversify_with_summary  # noqa: E402
from rerank.spark.measuring import SparkSummary, measure  # noqa: E402

__all__ = ["SparkResult", "SparkSummary", "diversify", "diversify_with_summary", "measure"]

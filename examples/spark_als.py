"""From Spark's ALS to re-ranked lists in the Parquet directory `lists`."""

import os
import sys

from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession
from ratings import load_ratings

import rerank

os.environ.setdefault("PYSPARK_PYTHON", sys.executable)  # the workers need this package too
spark = SparkSession.builder.config("spark.sql.shuffle.partitions", 4).getOrCreate()
ratings = load_ratings()
als = ALS(userCol="user_id", itemCol="item_id", implicitPrefs=True, maxIter=5, seed=0)
candidates = (
    als.setNumBlocks(2).fit(spark.createDataFrame(ratings)).recommendForAllUsers(60).cache()
)
segments = spark.createDataFrame(rerank.segment_users(ratings).reset_index())

result = rerank.spark.diversify_with_summary(candidates, segments, shards=2)
result.lists.write.parquet("lists")
print(result.summary)

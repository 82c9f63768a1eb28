"""`rerank.spark` against Spark's own top 10, and its gain on real candidates.

    python benchmarks/spark.py [--users 500000 2000000] [--shared-at 500000]
    python benchmarks/spark.py --users --cases CASES [--verify SCRIPT]

Executors are separate processes, so that the driver's memory is its own.
"""

import argparse
import os
import runpy
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import pandas as pd
from measure import (
    compute_reference_share,
    get_peak_megabytes,
    make_arrays,
    make_tables,
    read_case,
    read_reference_rows,
    reset_peak,
    run_in_new_process,
    to_markdown,
)
from pyspark.sql import SparkSession, Window
from pyspark.sql import functions as sql

import rerank

SHARDS, WARM_UP_USERS = 8, 500_000


def start_session():
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    options = {
        "spark.driver.memory": "600m",
        "spark.executor.memory": "3g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": str(SHARDS),
    }
    spark = SparkSession.builder.master("local-cluster[2,1,3072]").config(map=options).getOrCreate()
    spark.sparkContext.setLogLevel("ERROR")
    return spark


def write_candidates(users, directory):
    candidates, segments = make_tables(make_arrays(users))
    candidates.to_parquet(f"{directory}/candidates", row_group_size=1 << 20)
    segments.reset_index().to_parquet(f"{directory}/segments")


def select_top_ten(candidates, _):
    by_score = Window.partitionBy("user_id").orderBy(sql.desc("score"))
    return candidates.withColumn("rank", sql.row_number().over(by_score)).where("rank <= 10"), None


def make_rerank_job(search_tasks):
    def run_job(*frames):
        result = rerank.spark.diversify_with_summary(
            *frames, shards=SHARDS, search_tasks=search_tasks
        )
        return result.lists, result.summary

    return run_job


def time_jobs(spark, users, shared):
    """Yield a row for each job, timed from Parquet to Parquet."""
    jobs = {"top 10 by a window": select_top_ten, "`diversify`": make_rerank_job(None)}
    jobs |= {f"with `search_tasks={SHARDS}`": make_rerank_job(SHARDS)} if shared else {}
    heap, base = spark._jvm.java.lang.management.ManagementFactory.getMemoryMXBean(), None
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_candidates, users, directory)
        for name, job in jobs.items():
            reset_peak()
            start = perf_counter()
            frames = (spark.read.parquet(f"{directory}/{f}") for f in ("candidates", "segments"))
            lists, summary = job(*frames)
            lists.write.parquet(f"{directory}/lists", mode="overwrite")
            seconds = perf_counter() - start
            base = base or seconds
            heap.gc()
            yield {
                "users": f"{users:,}",
                "job": name,
                "seconds": round(seconds, 1),
                "times the top 10": round(seconds / base, 1),
                "gain in the objective": format_gain(summary) if summary else "",
                "Python driver's peak, MB": round(get_peak_megabytes()),
                "JVM driver's live heap, MB": heap.getHeapMemoryUsage().getUsed() >> 20,
            }


def format_gain(summary):
    change = summary.objective_after / summary.objective_before - 1
    return " ".join([f"{change:+.1%}", *summary.notes])


def measure_quality(spark, directory, verify):
    cases = "row == 'default' and case in ('ml-1m/als', 'gowalla/itemknn')"
    for row in read_reference_rows(directory).query(cases).itertuples():
        candidates, segments = read_case(directory, row.case)
        path = str(Path(directory, f"{row.case}.parquet"))
        frames = spark.read.parquet(path), spark.createDataFrame(segments)
        for shards, tasks in (8, 1), (24, 1), (8, 8), (24, 24):
            result = rerank.spark.diversify_with_summary(*frames, shards=shards, search_tasks=tasks)
            broken = "not checked"
            if verify:
                broken = verify(candidates, segments, result.lists.toPandas())["broken"] or "none"
            share = compute_reference_share(result.summary.objective_after, row)
            yield {
                "case": row.case,
                "shards": shards,
                "search tasks": tasks,
                "share of the reference gain": f"{share:.1%}",
                "broken invariants": broken,
            }


def print_table(rows):
    print(to_markdown(pd.DataFrame(rows)), end="\n\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, nargs="*", default=[500_000, 2_000_000])
    parser.add_argument(
        "--shared-at", type=int, nargs="*", default=[500_000], help="also time 8 search tasks here"
    )
    parser.add_argument("--cases")
    parser.add_argument("--verify")
    arguments = parser.parse_args()
    with start_session() as spark:
        if arguments.users:  # both jobs take far longer until the JVM has compiled them
            list(time_jobs(spark, WARM_UP_USERS, shared=False))
        for users in arguments.users:
            print_table(time_jobs(spark, users, users in arguments.shared_at))
        if arguments.cases:
            verify = arguments.verify and runpy.run_path(arguments.verify)["verify_lists"]
            print_table(measure_quality(spark, arguments.cases, verify))


if __name__ == "__main__":
    main()

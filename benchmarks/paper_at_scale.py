"""Measure time and peak memory of the paper's recipe on 20 million synthetic ratings."""

import multiprocessing
import tempfile
import time
from pathlib import Path

from measure import get_peak_megabytes

import rerank
from rerank.benchmarking.datasets import generate_ratings
from rerank.io.writing import write_table


def write_ratings(path):
    write_table(
        generate_ratings(user_count=138_493, item_count=26_744, rating_count=20_000_263), path
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        ratings_path = Path(directory, "ratings.csv")
        writer_process = multiprocessing.get_context("spawn").Process(
            target=write_ratings, args=(ratings_path,)
        )
        writer_process.start()
        writer_process.join()
        start = time.perf_counter()
        rerank.benchmark(ratings_path, recipe="paper", out=Path(directory, "out"))
        with ratings_path.open("rb") as file:
            row_count = sum(1 for _ in file) - 1
    print(
        f"{row_count:,} ratings: {time.perf_counter() - start:.0f} s, "
        f"{get_peak_megabytes() / 1024:.1f} GB peak memory."
    )

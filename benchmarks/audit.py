"""Time the audit of an impression log against Arrow's bare read of the same file.

    python benchmarks/audit.py [VISITS] [FORMAT ...]

The log has VISITS visits (default: a million) of 10 impressions, in order of time, by a third as
many users with very unequal activity. FORMAT is csv, jsonl or parquet. The JSON Lines file has the
columns of `rerank serve --log`, so its audit also compares with a baseline.
"""

import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from measure import make_arrays, to_markdown
from pyarrow import csv, json, parquet

import rerank

READERS = {"csv": csv.read_csv, "jsonl": json.read_json, "parquet": parquet.read_table}


def write_log(path, visit_count):
    """Write a log in the format of `path`'s extension. Return the segments, unless it has them."""
    items, scores, segments = make_arrays(visit_count // 3)
    random = np.random.default_rng(0)
    users = (len(items) * random.random(visit_count) ** 2).astype(int)
    seconds = 1_700_000_000 + np.sort(random.integers(14 * 86_400, size=visit_count))
    shown = [*range(8), 20, 30]
    if path.suffix == ".jsonl":
        visits = {
            "timestamp": pd.to_datetime(seconds, unit="s", utc=True),
            "user_id": users.astype(str),
            "segment": segments[users].astype(str),
            "item_ids": items[:, shown][users].astype(str).tolist(),
            "scores": scores[:, shown][users].tolist(),
            "promoted": [[rank >= 10 for rank in shown]] * visit_count,
            "baseline_item_ids": items[users, :10].astype(str).tolist(),
            "loss": 0.1 * random.random(visit_count),
        }
        pd.DataFrame(visits).to_json(path, orient="records", lines=True, date_format="iso")
        return None
    visits = {"request_id": np.arange(visit_count), "timestamp": seconds, "user_id": users}
    rows = {name: values.repeat(10) for name, values in visits.items()}
    rows |= {"item_id": items[:, shown][users].ravel(), "rank": np.tile(range(1, 11), visit_count)}
    (csv.write_csv if path.suffix == ".csv" else parquet.write_table)(pa.table(rows), path)
    return pd.Series(segments)


def time_call(function):
    """Return the shorter wall time of two calls, in seconds."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def main(visit_count=1_000_000, *formats):
    rows = []
    for name in formats or READERS:
        with TemporaryDirectory() as directory:
            path = Path(directory, f"log.{name}")
            segments = write_log(path, int(visit_count))
            read = time_call(partial(READERS[name], path))
            audit = time_call(partial(rerank.audit, path, segments))
        rows.append([name, f"{read:.2f}", f"{audit:.2f}", f"{audit / read:.1f}"])
    print(to_markdown(pd.DataFrame(rows, columns=["format", "read (s)", "audit (s)", "ratio"])))


if __name__ == "__main__":
    main(*sys.argv[1:])

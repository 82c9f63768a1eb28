"""What the benchmark scripts share: synthetic candidates, the MMR baseline, and timing."""

import multiprocessing
import os
import platform
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

DEPTH = 60


def make_arrays(users, items=20_000, segments=15, ties=False, seed=0):
    """Sorted top-60 candidates. Popularity has a long tail, and each segment has its own hits."""
    random = np.random.default_rng(seed)
    labels = random.integers(segments, size=users)
    log_ranks = np.log1p(np.arange(items, dtype=np.float32))
    segment_orders = np.stack(
        [np.argsort(log_ranks + random.normal(size=items)) for _ in range(segments)]
    )
    ids, scores = np.empty((users, DEPTH), np.int64), np.empty((users, DEPTH), np.float32)
    steps = np.arange(DEPTH)
    for first in range(0, users, 50_000):
        rows = slice(first, first + 50_000)
        shape = ids[rows].shape
        ranks = np.sort((items - DEPTH) ** random.random(shape)).astype(int) - 1 + steps  # distinct
        drawn = -0.3 * log_ranks[ranks] + random.normal(0, 0.5, shape)
        order = np.argsort(-drawn)
        ids[rows] = np.take_along_axis(segment_orders[labels[rows, None], ranks], order, 1)
        scores[rows] = np.take_along_axis(drawn, order, 1)
    return ids, np.round(scores * 2) / 2 if ties else scores, labels


def make_tables(arrays, text=False, shuffled=False):
    ids, scores, labels = arrays
    rows = np.random.default_rng(0).permutation(ids.size) if shuffled else np.arange(ids.size)
    users, items = pd.Index(np.arange(len(ids))), pd.Index(np.arange(ids.max() + 1))
    if text:
        users, items = (
            (prefix + index.astype(str)).astype("string[pyarrow]")
            for prefix, index in (("user-", users), ("item-", items))
        )
    columns = {"user_id": users[rows // DEPTH], "item_id": items[ids.ravel()[rows]]}
    candidates = pd.DataFrame({**columns, "score": scores.ravel()[rows]}, copy=False)
    return candidates, pd.Series(labels, users.rename("user_id"), name="segment")


def time_best_run(function, budget=3.0):
    """The shortest of 2 to 15 runs."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < budget and len(times) < 15):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def time_mmr():
    """Microseconds per user of pyversity's MMR, 60 to 10, with 64-dimensional embeddings."""
    import pyversity

    ids, scores, _ = make_arrays(3000)
    embeddings = np.random.default_rng(0).normal(size=(ids.max() + 1, 64)).astype(np.float32)

    def run_mmr():
        for items, row in zip(ids, scores, strict=True):
            pyversity.diversify(embeddings[items], row, 10, strategy="mmr", diversity=0.5)

    return time_best_run(run_mmr, budget=0.6) / len(ids) * 1e6


def get_peak_megabytes():
    """Peak resident memory, on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return get_peak_megabytes()


def time_command(arguments, directory, **environment):
    """Wall seconds and peak megabytes of a command."""
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        arguments, cwd=directory, env=os.environ | environment, **quiet
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def list_cases(directory):
    files = sorted(Path(directory).glob("*/*.parquet"))
    return [
        f"{f.parent.name}/{f.stem}" for f in files if f.stem not in ("train", "test", "segments")
    ]


def read_case(directory, name):
    """A case's candidates and segments. `name` is like ml-1m/als."""
    path = Path(directory, f"{name}.parquet")
    return pd.read_parquet(path), pd.read_parquet(path.with_name("segments.parquet"))


def read_reference_rows(directory):
    return pd.read_csv(Path(directory, "reference.csv"))


def compute_reference_share(total, row):
    return (total - row.top_n) / (row.reference - row.top_n)


def to_markdown(table):
    rows = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def describe_versions():
    return f"Python {platform.python_version()}, numpy {np.__version__}, pandas {pd.__version__}"

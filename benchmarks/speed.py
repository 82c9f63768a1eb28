"""Time and memory of every interface, as a ratio to pyversity's MMR in the same run.

    python benchmarks/speed.py [interfaces] [shapes] [start] [--users 1000 ...]

Each measurement runs in a new process, on Linux. Peak memory excludes the inputs, except for
commands, where it is that of the whole process.
"""

import argparse
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from measure import (
    DEPTH,
    describe_versions,
    get_peak_megabytes,
    make_arrays,
    make_tables,
    reset_peak,
    run_in_new_process,
    time_best_run,
    time_command,
    time_mmr,
    to_markdown,
)

import rerank
from rerank.io.writing import write_table

RERANK = Path(sys.executable).with_name("rerank")
COLUMNS = ["case", "users", "µs per user", "times faster than MMR", "peak MB"]


def prepare_arrays(data, **settings):
    return partial(rerank.diversify_arrays, *data, **settings)


def prepare_unsorted_arrays(data):
    order = np.argsort(np.random.default_rng(0).random(data[0].shape))
    return prepare_arrays((*(np.take_along_axis(part, order, 1) for part in data[:2]), data[2]))


def prepare_table(data, **layout):
    return partial(rerank.diversify, *make_tables(data, **layout))


def prepare_online(data):
    def run_workload():
        reranker = rerank.OnlineReranker(pd.Series(data[2]))
        for user, (items, scores) in enumerate(zip(*data[:2], strict=True)):
            reranker.rerank(user, items, scores)

    return run_workload


def prepare_audit(data, has_candidates=False):
    candidates, segments = make_tables(data)
    lists = rerank.diversify(candidates, segments).lists
    return partial(rerank.audit, lists, segments, candidates=candidates if has_candidates else None)


def prepare_tune(data):
    candidates, segments = make_tables(data)
    return partial(rerank.tune, candidates, segments, candidates.iloc[::37])


INTERFACES = {
    "`diversify_arrays`": prepare_arrays,
    "`diversify_arrays`, unsorted": prepare_unsorted_arrays,
    "`diversify_arrays`, 64-bit hashes as ids": lambda data: prepare_arrays(
        (data[0] * 0x1E3779B97F4A7C15, *data[1:])
    ),
    "`diversify`, integer ids, grouped": prepare_table,
    "`diversify`, integer ids, shuffled": partial(prepare_table, shuffled=True),
    "`diversify`, text ids, grouped": partial(prepare_table, text=True),
    "`diversify`, text ids, shuffled": partial(prepare_table, text=True, shuffled=True),
    "`OnlineReranker`, arrays": prepare_online,
    "`segment_users`, 60 interactions each": lambda data: partial(
        rerank.segment_users, make_tables(data)[0]
    ),
    "`audit`": prepare_audit,
    "`audit`, with candidates": partial(prepare_audit, has_candidates=True),
    "`tune`": prepare_tune,
}
SHAPES = {
    "100 items": ({"items": 100}, {}),
    "a million items": ({"items": 1_000_000}, {}),
    "2 segments": ({"segments": 2}, {}),
    "200 segments": ({"segments": 200}, {}),
    "n = 5": ({}, {"n": 5}),
    "n = 20": ({}, {"n": 20}),
    "q = 0": ({}, {"q": 0}),
    "q = 0.5": ({}, {"q": 0.5}),
    "q = 2": ({}, {"q": 2}),
    "heavy ties": ({"ties": True}, {}),
}


def measure_function(name, user_count):
    """Return microseconds per user, the speedup over MMR, and peak megabytes for case `name`."""
    shape, settings = SHAPES.get(name, ({}, {}))
    prepare = INTERFACES.get(name, partial(prepare_arrays, **settings))
    prepare(make_arrays(300))()  # loads the libraries and the kernels
    run_workload = prepare(make_arrays(user_count, **shape))
    before = reset_peak()
    microseconds = time_best_run(run_workload) / user_count * 1e6
    megabytes = get_peak_megabytes() - before
    return microseconds, time_mmr() / microseconds, megabytes


def format_row(name, user_count, microseconds, speedup, megabytes):
    """Return one table row, in the order of `COLUMNS`."""
    return name, f"{user_count:,}", f"{microseconds:,.2f}", f"{speedup:,.2f}", f"{megabytes:,.0f}"


def write_inputs(user_count, directory, extension):
    """Write the inputs of `run_line`. The `extension` "nested.parquet" has one row per user."""
    candidates, segments = make_tables(make_arrays(user_count))
    write_table(segments.reset_index(), f"{directory}/segments.{extension}")
    if extension != "nested.parquet":
        write_table(candidates, f"{directory}/candidates.{extension}")
        return
    records = pa.table(candidates[["item_id", "score"]]).to_struct_array().combine_chunks()
    lists = pa.LargeListArray.from_arrays(np.arange(user_count + 1) * DEPTH, records)
    nested = pa.table({"user_id": segments.index, "items": lists})
    pyarrow.parquet.write_table(nested, f"{directory}/candidates.{extension}")


def time_cli(command_line, directory, **environment):
    return time_command([RERANK, *command_line.split()], directory, **environment)


def run_line(extension):
    return f"run candidates.{extension} --segments segments.{extension} -o lists.{extension}"


def measure_commands(user_counts):
    """Return the wall-clock time and peak memory of `rerank run` for each format and size."""
    rows = []
    for extension, user_count in product(("parquet", "nested.parquet", "csv"), user_counts):
        with tempfile.TemporaryDirectory() as directory:
            run_in_new_process(write_inputs, user_count, directory, extension)
            seconds, megabytes = min(time_cli(run_line(extension), directory) for _ in range(2))
        rows.append(
            (f"`rerank run`, {extension}", f"{user_count:,}", f"{seconds:.2f}", f"{megabytes:,.0f}")
        )
    return pd.DataFrame(rows, columns=["whole process", "users", "seconds", "peak MB"])


def measure_startup():
    with tempfile.TemporaryDirectory() as directory:
        run_in_new_process(write_inputs, 1000, directory, "parquet")
        rows = []
        for command_line in ("--help", run_line("parquet"), "demo"):
            cache = tempfile.mkdtemp(dir=directory)
            rows.append(
                [
                    f"`rerank {command_line.split()[0]}`",
                    *(
                        f"{time_cli(command_line, directory, NUMBA_CACHE_DIR=cache)[0]:.2f} s"
                        for _ in range(2)
                    ),
                ]
            )
    return pd.DataFrame(
        rows, columns=["whole process", "first run (compiles)", "second run (cached)"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["interfaces", "shapes", "start"])
    parser.add_argument("--users", type=int, nargs="+", default=[1000, 6000, 100_000, 1_000_000])
    arguments = parser.parse_args()
    mmr_microseconds = run_in_new_process(time_mmr)
    print(f"{describe_versions()}. MMR takes {mmr_microseconds:.0f} µs per user.")
    for part, names in (("interfaces", INTERFACES), ("shapes", SHAPES)):
        if part in arguments.parts:
            rows = [
                format_row(
                    name, user_count, *run_in_new_process(measure_function, name, user_count)
                )
                for name, user_count in product(names, arguments.users)
            ]
            print("\n" + to_markdown(pd.DataFrame(rows, columns=COLUMNS)), flush=True)
    if "interfaces" in arguments.parts:
        print("\n" + to_markdown(measure_commands(arguments.users)), flush=True)
    if "start" in arguments.parts:
        print("\n" + to_markdown(measure_startup()), flush=True)


if __name__ == "__main__":
    main()

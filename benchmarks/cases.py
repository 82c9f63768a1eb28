"""Build CASES, the precomputed candidates that the other scripts take, from raw ratings.

    python benchmarks/cases.py DATA CASES

For each of ml-100k, ml-1m and libimseti in DATA, CASES gets a directory with train, test (a random
fifth), segments (15, learned from train) and each model's top 60, all as Parquet.
"""

import argparse
from pathlib import Path

from measure import DEPTH

from rerank.benchmarking.datasets import load_dataset
from rerank.benchmarking.models import MODELS, generate_candidates
from rerank.benchmarking.ratings import split_ratings
from rerank.data.column_spec import ColumnSpec
from rerank.io.writing import write_table
from rerank.segmenting.segment_users import DEFAULT_SEGMENT_COUNT

DATASETS = "ml-100k", "ml-1m", "libimseti"
# The built-in model behind each file of candidates.
MODEL_NAMES = {"svd": "svd", "itemknn": "itemknn", "als": "mf"}
SEED = 0


def build_case(source, directory):
    dataset = load_dataset(source, ColumnSpec())
    train, test = split_ratings(dataset.ratings, "random", 1, SEED)
    tables = {
        "train": train.to_frame(),
        "test": test.to_frame(),
        "segments": train.fit_segments(DEFAULT_SEGMENT_COUNT, SEED).to_series().reset_index(),
    }
    for file, model in MODEL_NAMES.items():
        tables[file] = generate_candidates(MODELS[model](train, SEED), DEPTH, dataset.is_reciprocal)
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        ids = dict.fromkeys(
            table.filter(like="_id"), "int64"
        )  # they load as strings from text files
        write_table(table.astype(ids), directory / f"{name}.parquet")
    print(f"Wrote {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", type=Path)
    arguments = parser.parse_args()
    for name in DATASETS:
        build_case(arguments.data / name, arguments.cases / name)

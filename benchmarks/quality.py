"""The share of a slow reference greedy's gain that `diversify` reaches on real candidates.

    python benchmarks/quality.py CASES [--verify SCRIPT]

docs/performance.md describes CASES. If it has no reference.csv, the reference is solved here, at
default settings. SCRIPT is an independent checker with a function
verify_lists(candidates, segments, lists, **settings).
"""

import argparse
import runpy
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from measure import (
    compute_reference_share,
    list_cases,
    read_case,
    read_reference_rows,
    to_markdown,
)

import rerank
from rerank.settings import SETTING_DESCRIPTIONS


def run_slow_schedule(sweep, budget, schedule):
    """Lower one multiplier by 5% per sweep, until the whole budget could add 2% to the gain."""
    multiplier, gain = 10 * schedule.first_multiplier, 0.0
    while multiplier * budget.total >= 0.02 * gain:
        gain = budget.run_sweep(sweep, budget.make_iteration(multiplier))
        multiplier *= 0.95
    return gain, multiplier


def load_references(directory):
    if Path(directory, "reference.csv").exists():
        return read_reference_rows(directory)
    rows = []
    with patch("rerank.solver.search.run_threshold_greedy", run_slow_schedule):
        for case in list_cases(directory):
            summary = rerank.diversify(*read_case(directory, case)).summary
            rows.append((case, "default", summary.objective_before, summary.objective_after))
    return pd.DataFrame(rows, columns=["case", "row", "top_n", "reference"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases")
    parser.add_argument("--verify")
    arguments = parser.parse_args()
    verify_lists = arguments.verify and runpy.run_path(arguments.verify)["verify_lists"]
    rows = []
    for row in load_references(arguments.cases).itertuples():
        candidates, segments = read_case(arguments.cases, row.case)
        settings = {name: getattr(row, name) for name in SETTING_DESCRIPTIONS if hasattr(row, name)}
        result = rerank.diversify(candidates, segments, **settings)
        objective = result.summary.objective_after
        if verify_lists:
            report = verify_lists(candidates, segments, result.lists, **settings)
            if report["broken"] or not np.isclose(report["objective_after"], objective):
                raise SystemExit(f"{row.case} with {settings}: {report}")
        rows.append((row.case, row.row, f"{compute_reference_share(objective, row):.1%}"))
    table = pd.DataFrame(rows, columns=["case", "row", "share"])
    print(to_markdown(table.pivot(index="case", columns="row", values="share").reset_index()))
    if verify_lists:
        print("\nThe checker finds no broken invariant, and the same objective.")


if __name__ == "__main__":
    main()

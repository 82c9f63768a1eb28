import json
from pathlib import Path

import pandas as pd
import pytest


def test_benchmark_writes_its_output_directory_and_replays_it(command, monkeypatch):
    monkeypatch.setattr("rerank.benchmarking.comparison.FRONTIER_LOSS_SHARES", [0.05, 0.3])
    result = command("benchmark past.parquet -k 4 --seeds 1 --loss 0.1 --out run")
    assert "random slots" in result.stdout
    assert {path.name for path in Path("run").iterdir()} == {
        *("results.csv", "equal_accuracy.csv", "frontiers.csv", "tests.csv", "per_user.parquet"),
        *("report.html", "table.tex", "frontier-svd.svg", "loss-svd.svg"),
        *("settings.toml", "run.json"),
    }
    assert set(pd.read_csv("run/results.csv").level) == {"top n", "0.1", "random slots"}
    assert "overwrite an input" in command("benchmark run/results.csv --out run", status=2).stderr
    assert "--n." in command("benchmark --replay run/run.json --n 4", status=2).stderr
    replayed = json.loads(command("benchmark --replay run/run.json --json").stdout)["results"]
    assert [row["gain"] for row in replayed] == pytest.approx(pd.read_csv("run/results.csv").gain)


def test_benchmark_takes_a_split_and_several_candidate_files(command):
    Path("day=1").mkdir()
    pd.read_csv("candidates.csv").groupby("user_id").head(12).to_csv("day=1/als.csv", index=False)
    line = "benchmark --train past.parquet -k 3 --seeds 1 --json --candidates day=1/als.csv"
    output = json.loads(command(f"{line} --candidates deep=candidates.csv").stdout)
    assert {row["model"] for row in output["results"]} == {"als", "deep"}
    assert list(output["inputs"]) == ["candidates:als", "candidates:deep", "train"]
    assert "NAME=FILE" in command(f"{line} --candidates als=candidates.csv", status=2).stderr

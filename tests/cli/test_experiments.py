import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import rerank
from tests.ab.test_compare import simulate_feedback

TUNE = "tune candidates.csv --segments segments.csv --held-out later.csv -o settings.toml"


def test_run_reproduces_the_point_that_tune_chose(command):
    tuned = json.loads(command(f"{TUNE} --max-ndcg-drop 0.1 --keep 2 --keep 4 --json").stdout)
    ran = json.loads(
        command("run candidates.csv --segments segments.csv --config settings.toml --json").stdout
    )
    assert ran["settings"] == tuned["settings"]
    assert ran["total_after"] == pytest.approx(tuned["point"]["total_diversity"], rel=1e-12)


@pytest.mark.parametrize(
    "flags", ["--activity activity.csv", "--interactions visits.csv --activity-horizon 7D"]
)
def test_tune_prints_calls_that_repeat_activity_and_encoding(command, segments, flags):
    random = np.random.default_rng(0)
    pd.DataFrame({"user_id": segments.index, "activity": random.random(200)}).to_csv(
        "activity.csv", index=False
    )
    users = np.repeat(segments.index, random.geometric(0.2, 200))
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(60, size=len(users)), "D")
    pd.DataFrame({"user_id": users, "item_id": 1, "timestamp": times}).to_csv(
        "visits.csv", index=False
    )
    segments.map("é{}".format).to_csv("segments.csv", encoding="latin-1")
    line = f"{TUNE} {flags} --encoding segments=latin-1 --max-ndcg-drop 0.2 --maximize total --json"
    tuned = json.loads(command(line).stdout)
    assert (tuned["weighting"], tuned["maximize"]) == ("activity", "total")
    expected = pytest.approx(tuned["point"]["total_diversity"], rel=1e-9)
    run_arguments = [*shlex.split(tuned["command"])[1:], "--json"]
    assert json.loads(command(run_arguments).stdout)["total_after"] == expected
    assert eval(tuned["python_call"], {"rerank": rerank}).summary.total_after == expected


def test_tune_writes_no_settings_if_none_passes(command):
    assert (
        "The most that any loss gains"
        in command(f"{TUNE} --min-gain 99 --report r.html", status=2).stderr
    )
    assert (Path("settings.toml").exists(), Path("r.html").exists()) == (False, True)


def test_ab_reads_a_log(command):
    simulate_feedback(0, effect=9, users=200).to_csv("log.csv", index=False)
    weights = "--arm top_n=1 --arm random_slots=1 --arm rerank=1"
    figures = json.loads(
        command(f"ab log.csv --segments segments.csv --outcome dwell {weights} --json").stdout
    )
    assert [row["arm"] for row in figures["effects"] if row["significant"]] == ["rerank"]
    assert "users per arm" in command("ab log.csv --segments segments.csv").stdout


def test_ab_takes_an_encoding(command):
    simulate_feedback(0, arms=("control", "été")).to_csv("log.csv", index=False, encoding="latin-1")
    assert "été" in json.loads(command("ab log.csv --encoding latin-1 --json").stdout)["users"]

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from tests.cases import make_held_out, make_tables

pytestmark = pytest.mark.usefixtures("sparse_grid")


def make_leave_one_out(candidates):
    return make_held_out(candidates).groupby("user_id").sample(1, random_state=0)


@pytest.mark.parametrize("options", ["", "--min-gain 0.05 --keep 1 --keep 2 --n 6 --slots 3,5"])
def test_sparse_held_out_data_suggests_commands_that_produce_settings(
    tmp_path, monkeypatch, options
):
    monkeypatch.chdir(tmp_path)
    candidates, segments = make_tables(users=80)
    candidates.rename(columns={"score": "my guess"}).to_csv("it's.csv", index=False)
    segments.to_csv("segments.csv")
    make_leave_one_out(candidates).to_csv("one.csv", index=False)
    files = "\"it's.csv\" --segments segments.csv --held-out one.csv --score-col 'my guess'"
    failed = CliRunner().invoke(main, shlex.split(f"tune {files} {options} -o 'a b.toml'"))
    assert failed.exit_code == 2
    assert "2%" in failed.stderr
    assert "cannot be certified with one held-out item per user" in failed.stderr
    commands = [line for line in failed.stderr.splitlines() if line.startswith("rerank ")]
    assert len(commands) == 2
    for command in commands:
        assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0
        assert rerank.Settings.load("a b.toml").slots == ((3, 5) if options else None)
        Path("a b.toml").unlink()


@pytest.mark.parametrize("seed", range(3))
def test_certifiable_drop_is_the_smallest_feasible_limit(seed):
    candidates, segments = make_tables(users=150, seed=seed)
    tables = {
        "candidates": candidates,
        "segments": segments,
        "held_out": make_leave_one_out(candidates),
    }
    tables |= {"max_user_loss": float("inf")}
    summary = rerank.tune(**tables).summary
    assert summary.settings is None
    again = eval(summary.next_steps[0].command, {"rerank": rerank} | tables)
    assert again.summary.point["choosing_bound"] <= summary.certifiable_drop
    assert rerank.tune(**tables, max_ndcg_drop=summary.certifiable_drop - 0.011).summary.problem


def test_ndcg_increase_is_not_described_as_a_drop(candidates, segments):
    positions = candidates.groupby("user_id").cumcount()
    held_out = candidates[(positions >= 10) | (positions == 0) & (candidates.user_id % 10 == 0)]
    problem = rerank.tune(
        candidates, segments, held_out, max_ndcg_drop=0, min_gain=0.001, max_user_loss=0.002
    ).summary.problem
    assert "nDCG rises " in problem
    assert " -" not in problem


@pytest.mark.parametrize(
    ("held_out", "options", "message"),
    [
        (slice(0, 10), {"max_ndcg_drop": 0.01, "min_gain": 0.3}, "nDCG drops .* A higher keep"),
        (slice(25, 30), {}, "only 0 hits .* no limit under 100%"),
        (None, {"min_gain": 50}, "The most that any loss gains"),
        (None, {"n": 30}, "No loss changes any list"),
    ],
)
def test_infeasible_goal_reports_its_cause(candidates, segments, held_out, options, message):
    rows = None if held_out is None else candidates.groupby("user_id").nth(held_out)
    tuned = rerank.tune(candidates, segments, rows, **options)
    assert " ".join(tuned.summary.problem.split()) in " ".join(str(tuned).split())
    assert not tuned.curve.chosen.any()
    with pytest.raises(rerank.InputError, match=message):
        _ = tuned.settings


def test_no_change_is_recommended_if_no_row_gains(candidates, segments):
    # With one segment every audience has diversity 1, so only the total can grow.
    tables = candidates, segments * 0, make_held_out(candidates)
    tuned = rerank.tune(*tables, max_ndcg_drop=0.2)
    assert tuned.curve.passes.any()
    assert set(tuned.curve.verdict) == {"too little gain"}
    with pytest.raises(
        rerank.InputError, match=r"(?s)No setting gains, so make no change.*maximize"
    ):
        _ = tuned.settings
    assert rerank.tune(*tables, max_ndcg_drop=0.2, maximize="total").summary.point["gain"] > 0.01


def test_summary_names_a_loss_that_only_sampling_error_rejects():
    candidates, segments = make_tables(users=500)
    unrelated_to_scores = candidates.sample(frac=0.3, random_state=0)
    tuned = rerank.tune(candidates, segments, unrelated_to_scores, max_ndcg_drop=0.015)
    row = tuned.curve.set_index("loss").loc[tuned.summary.loss_ruled_out_by_noise]
    assert row.choosing_drop <= 0.015 < row.choosing_bound
    assert row.per_impression_gain >= 2 * tuned.summary.point["per_impression_gain"]
    assert "More held-out data might allow more" in " ".join(str(tuned).split())

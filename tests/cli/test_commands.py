import errno
import io
import json
import logging
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest

import rerank
from rerank.cli import output

RUN = "run candidates.csv --segments segments.csv"


def test_run_writes_same_lists_as_diversify(command, candidates, segments):
    result = command(f"{RUN} -o lists.csv --n 5 --loss 0.1 --max-user-loss 0.2")
    expected = rerank.diversify(candidates, segments, n=5, loss=0.1, max_user_loss=0.2)
    pd.testing.assert_frame_equal(pd.read_csv("lists.csv"), expected.lists)
    assert f"{expected.summary.total_after:,.1f}" in result.stdout
    assert "score = score" in result.stdout


def test_run_reads_stdin_and_writes_stdout(command):
    result = command("run - --segments segments.csv", stdin=Path("candidates.csv").read_bytes())
    assert len(pd.read_csv(io.StringIO(result.stdout))) == 2000
    assert "Total diversity" in result.stderr


def test_options_override_settings_file(command):
    rerank.Settings(n=4, loss=0.2).save("settings.toml")
    summary = json.loads(command(f"{RUN} --config settings.toml --loss 0.1 --json").stdout)
    assert (summary["settings"]["n"], summary["settings"]["loss"]) == (4, 0.1)


def test_run_learns_same_segments_as_segment_command(command):
    command("segment past.parquet -o learned.csv")
    command("run candidates.csv --segments learned.csv -o one.csv")
    command("run candidates.csv --interactions past.parquet -o other.csv --report r.html")
    assert Path("one.csv").read_bytes() == Path("other.csv").read_bytes()
    assert Path("r.html").exists()


def test_segment_keeps_previous_segments(command, segments):
    summary = json.loads(
        command("segment past.parquet --previous segments.csv -o new.csv --json").stdout
    )
    assert pd.read_csv("new.csv").set_index("user_id").segment.to_dict() == segments.to_dict()
    assert summary["users"] == 200


def test_audit_agrees_with_run(command):
    run_summary = json.loads(command(f"{RUN} -o lists.parquet --json").stdout)
    line = "audit lists.parquet --segments segments.csv --candidates candidates.csv"
    line += " --held-out later.csv"
    summary = json.loads(command(f"{line} --q 1 --q 0.5 -o items.csv --json").stdout)
    assert summary["lists"]["total"] == pytest.approx(run_summary["total_after"], rel=1e-9)
    assert summary["cost"]["mean_loss"] == pytest.approx(run_summary["mean_loss"], rel=1e-9)
    assert pd.read_csv("items.csv")["lists_q0.5"].sum() == pytest.approx(
        summary["lists"]["by_q"]["0.5"]["total"]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{RUN} -o candidates.csv", "overwrite an input"),
        (f"{RUN} -o link.csv", "overwrite an input"),
        (f"{RUN} --report segments.csv", "overwrite an input"),
        (f"{RUN} -o a.csv --report a.csv", "two outputs"),
        ("run . --segments segments.csv -o part-0.csv", "overwrite an input"),
        ("segment past.parquet --previous segments.csv -o segments.csv", "overwrite an input"),
        (
            "run absent.csv --segments segments.csv -o absent/lists.csv",
            "Cannot write absent/lists.csv",
        ),
        ("run absent.csv --segments segments.csv -o lists.xls", "End its name in .csv"),
        ("run absent.csv --segments segments.csv", "absent.csv"),
        ("run - --segments -", "only one table"),
        ("run candidates.csv", "Give --segments"),
        (f"{RUN} --config absent.toml", "absent.toml"),
        (f"{RUN} --units score -o lists.csv", "explicit loss"),
        (f"{RUN} --slots 4,x", "--slots"),
        (f"{RUN} --activity-horizon 1D", "requires --interactions"),
        (f"{RUN} --activity-horizon 1D --interactions past.parquet", "No timestamp"),
        (f"{RUN} --slots 2", "from 4 to 10"),
        (f"{RUN} --max-per-category 2", "needs a catalogue"),
        ("segment past.parquet -k few", "'auto'"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(command, line, message):
    Path("link.csv").hardlink_to("candidates.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = command(line, status=2)
    assert message in result.stderr
    assert not result.stdout
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_long_run_prints_progress(command, monkeypatch):
    monkeypatch.setattr(output, "PROGRESS_INTERVAL_SECONDS", 0)
    assert "of the loss budget spent" in command(f"{RUN} -o lists.csv").stderr
    assert not logging.getLogger("rerank").handlers


def test_run_accepts_every_rule(command, candidates, segments):
    last = rerank.diversify(candidates, segments, loss=0.02).lists
    last.to_csv("last.csv", index=False)
    catalogue = pd.DataFrame({"item_id": range(120), "max_audience": 90})
    catalogue["category"] = catalogue.item_id.mod(4).map("kind {}".format)
    catalogue.to_csv("items.csv", index=False)
    candidates.iloc[::40, :2].to_csv("bought.csv", index=False)
    rules = "--catalogue items.csv --exclude bought.csv --previous last.csv"
    command(f"{RUN} {rules} --slots 7,4 --max-per-category 3 -o lists.csv --swaps swaps.csv")
    expected = rerank.diversify(
        candidates,
        segments,
        catalogue=catalogue,
        exclude=candidates.iloc[::40, :2],
        previous=last,
        slots=[4, 7],
        max_per_category=3,
    )
    pd.testing.assert_frame_equal(pd.read_csv("lists.csv"), expected.lists)
    pd.testing.assert_frame_equal(pd.read_csv("swaps.csv"), expected.swaps)


def test_segment_columns_are_crossed(command):
    users = pd.DataFrame({"user_id": range(200), "tier": ["a", "b"] * 100})
    users.assign(age=users.user_id % 3).to_csv("users.csv", index=False)
    line = "run candidates.csv --segments users.csv --segment-col tier --segment-col age --json"
    assert json.loads(command(line).stdout)["segments"] == 6


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt, 130, "Interrupted"), (BrokenPipeError(errno.EPIPE, ""), 1, "no file was")],
)
def test_interrupted_run_prints_cause_and_writes_nothing(
    command, monkeypatch, error, status, message
):
    monkeypatch.setattr("pyarrow.csv.write_csv", Mock(side_effect=error))
    assert message in command(f"{RUN} --state state.npz", status=status).stderr
    assert not Path("state.npz").exists()


def test_run_reads_or_estimates_activity(command, segments):
    days = pd.DataFrame([(u, d) for u in range(200) for d in range(0, 40, 1 + u % 30)])
    visits = pd.DataFrame(
        {"user_id": days[0], "item_id": days[1], "timestamp": 1.7e9 + 86400 * days[1]}
    )
    visits.to_parquet("visits.parquet")
    activity = rerank.estimate_activity(visits, "7D")
    activity.to_frame().to_parquet("activity.parquet")
    expected = rerank.diversify("candidates.csv", segments, activity=activity).summary
    for flags in (
        "--activity activity.parquet",
        "--interactions visits.parquet --activity-horizon 7D",
    ):
        summary = json.loads(command(f"{RUN} {flags} --json").stdout)
        assert summary["weighting"] == "activity"
        assert summary["objective_after"] == pytest.approx(expected.objective_after)


def test_encoding_applies_to_one_table_or_all(command):
    Path("items.csv").write_text("item_id,title\n2,Amélie\n", encoding="latin-1")
    assert "--encoding" in command(f"{RUN} --catalogue items.csv", status=2).stderr
    for encoding in ("catalogue=latin-1", "latin-1"):
        command(f"{RUN} --catalogue items.csv --encoding {encoding} --json --report report.html")
        assert "Amélie" in Path("report.html").read_text(encoding="utf-8").replace("\\u00e9", "é")


def test_run_counts_held_out_pairs_that_are_interactions(command):
    pairs = pd.read_csv("later.csv").merge(
        pd.read_parquet("past.parquet"), on=["user_id", "item_id"]
    )
    line = f"{RUN} --interactions past.parquet --held-out later.csv --json"
    assert f"interactions: {len(pairs)} of" in str(json.loads(command(line).stdout)["notes"])

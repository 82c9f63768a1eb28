"""What the state of a batch supplies: settings, segments, the segmenter and the rules."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from tests.cases import make_held_out, make_tables
from tests.online.streams import build_requests


def replay_pairs(workers, candidates):
    """Serve every user once, in random order, and return the served (user, item) pairs."""
    requests, random = build_requests(candidates), np.random.default_rng(0)
    return {
        (requests[index][0], item)
        for index in random.permutation(len(requests))
        for item in workers[random.integers(len(workers))].rerank(*requests[index]).item_ids
    }


def test_a_batch_supplies_settings_and_segments_but_no_counts(candidates, segments):
    result = rerank.diversify(candidates.query("user_id != 9"), segments[5:], loss=0.1)
    online = rerank.OnlineReranker.from_result(result)
    assert online.settings == result.summary.settings
    assert (online.summary.requests, online.summary.items, online.summary.mean_loss) == (0, 0, 0)
    assert "Requests: 0" in repr(online.summary)
    replay_pairs([online], candidates)
    assert (online.summary.users, online.summary.requests_without_segment) == (195, 5)
    assert "<table" in online.summary._repr_html_()


@pytest.mark.parametrize("id_type", [int, str])
def test_exclusions_are_kept_until_the_user_is_forgotten(tmp_path, candidates, segments, id_type):
    excluded = candidates[["user_id", "item_id"]].sample(frac=0.3, random_state=0)
    absent = pd.DataFrame({"user_id": [0, 0, 900], "item_id": [777, 777, 5]})
    exclude = pd.concat([excluded, absent]).astype(id_type)
    result = rerank.diversify(candidates, segments, exclude=exclude)
    rerank.OnlineReranker.from_result(result).save(tmp_path / "state")
    online = rerank.OnlineReranker.load(tmp_path / "state")
    assert online.forget(1)
    online.save(tmp_path / "state")
    online = rerank.OnlineReranker.load(tmp_path / "state")
    served = replay_pairs([online], candidates)
    assert len(served) == 2000
    assert {user for user, _ in served & set(excluded.itertuples(index=False))} == {1}
    assert online.rerank(0, [777, 778], [2, 1]).item_ids == [778]
    assert online.rerank(900, [5, 777], [2, 1]).item_ids == [777]
    with pytest.raises(rerank.InputError, match="pinned, but also blocked or excluded"):
        online.rerank(900, [5], [1], pinned=[5])


def test_launch_pairs_are_served(tmp_path):
    candidates, segments = make_tables(users=1000, items=400, depth=60)
    top_counts = candidates.groupby("user_id").head(10).item_id.value_counts()
    counts = candidates.item_id.value_counts()
    launches = counts.index[top_counts.reindex(counts.index, fill_value=0) < 5][:20]
    catalogue = pd.DataFrame({"item_id": launches, "min_audience": 20})
    result = rerank.diversify(candidates, segments, catalogue=catalogue)
    swaps = result.swaps.query("reason == 'min_audience'")
    pairs = set(zip(swaps.user_id, swaps.item_id, strict=True))
    served = replay_pairs([rerank.OnlineReranker.from_result(result)], candidates)
    assert len(pairs & served) >= 0.8 * len(pairs) > 200
    # If only half of the users visit, the others' launches go to those who do.
    served = replay_pairs([rerank.OnlineReranker.from_result(result)], candidates[:30_000])
    sizes = Counter(item for _, item in served)
    assert sum(min(sizes[item], 20) for item in launches) > 0.7 * 20 * len(launches)


def test_history_assigns_a_new_user_once(tmp_path, candidates):
    interactions = make_held_out(candidates)
    segmenter = rerank.Segmenter.fit(interactions, k=4)
    rerank.OnlineReranker.from_result(rerank.diversify(candidates, segmenter)).save(tmp_path / "s")
    online, labels = rerank.OnlineReranker.load(tmp_path / "s"), segmenter.segments
    histories = interactions.groupby("user_id").item_id.agg(list)
    one, other = (labels.index[labels == label][0] for label in (0, 1))
    online.rerank(one, ["x"], [1], history=histories[other])  # a known user keeps their segment
    online.rerank("new", ["x"], [1], history=histories[one])
    online.rerank("new", ["x"], [2], history=histories[other])
    assert online.summary.total_diversity == pytest.approx(1)
    online.rerank("unknown items", ["x"], [1], history=["y"])
    online.rerank("no items", ["x"], [1], history=[])
    assert (online.summary.users, online.summary.requests_without_segment) == (2, 2)


def test_history_without_a_segmenter_raises_for_a_new_user():
    online = rerank.OnlineReranker({"ann": "north"})
    assert online.rerank("ann", [1], [1], history=[2]).item_ids == [1]
    with pytest.raises(rerank.InputError, match="history needs a Segmenter"):
        online.rerank("new", [1], [1], history=[2])


@pytest.fixture
def run(tmp_path, monkeypatch, candidates, segments):
    monkeypatch.chdir(tmp_path)
    candidates.assign(pinned=candidates.index == 20).to_csv("candidates.csv", index=False)
    segments.to_csv("segments.csv")
    command = "run candidates.csv -o lists.csv --state state.npz --json "
    return lambda options: CliRunner().invoke(main, command + options)


def test_run_writes_the_rules_to_the_state_and_notes_the_pins(run):
    pd.DataFrame({"item_id": [17, 3], "blocked": [True, False]}).to_csv("items.csv", index=False)
    pd.DataFrame({"user_id": [1], "item_id": [18]}).to_csv("bought.csv", index=False)
    output = run("--segments segments.csv --catalogue items.csv --exclude bought.csv --loss 0.1")
    assert "does not keep pins" in json.loads(output.stdout)["notes"][-1]
    online = rerank.OnlineReranker.load("state.npz")
    assert online.settings.loss == 0.1
    assert online.rerank(1, [17, 18, 19], [3, 2, 1]).item_ids == [19]


def test_run_with_interactions_puts_the_segmenter_in_the_state(run, candidates):
    make_held_out(candidates).to_csv("past.csv", index=False)
    assert run("--interactions past.csv").exit_code == 0
    online = rerank.OnlineReranker.load("state.npz")
    online.rerank("new", [1], [1], history=range(20))
    assert online.summary.users == 1


def test_run_writes_both_files_or_neither(run, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    assert run("--segments segments.csv").exit_code != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["candidates.csv", "segments.csv"]

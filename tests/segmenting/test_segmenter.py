import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from tests.segmenting.test_segment_users import make_interactions

INTERACTIONS = make_interactions(4)


@pytest.fixture(scope="module")
def segmenter():
    return rerank.Segmenter.fit(INTERACTIONS)


def test_a_users_own_history_gives_their_segment(segmenter):
    assert segmenter.segments.equals(rerank.segment_users(INTERACTIONS))
    histories = INTERACTIONS.groupby("user_id").item_id.agg(list)
    assert histories.map(segmenter.assign).tolist() == segmenter.segments.tolist()


def test_assign_ignores_order_duplicates_id_type_and_unknown_items(segmenter):
    expected = segmenter.assign([3, 70, 71])
    for items in ({71, 70, 3}, np.array([3] * 9 + [70, 71]), ["3", 70.0, 71, "unknown", 10**6]):
        assert segmenter.assign(items) == expected
    assert segmenter.assign([]) is segmenter.assign(["unknown"]) is None
    with pytest.raises(rerank.InputError, match="Give a list"):
        segmenter.assign("3")


@pytest.mark.parametrize("id_format", [None, "id {}"])
def test_a_saved_segmenter_is_accepted_as_segments(tmp_path, candidates, id_format):
    def format_ids(table):
        ids = ["user_id", "item_id"] if id_format else []
        return table.assign(**{name: table[name].map(id_format.format) for name in ids})

    interactions, candidates = format_ids(INTERACTIONS), format_ids(candidates)
    segmenter = rerank.Segmenter.fit(interactions, k=4)
    segmenter.save(path := tmp_path / "segmenter")
    loaded, history = rerank.Segmenter.load(path), interactions.item_id[:25]
    assert loaded.segments.to_dict() == segmenter.segments.to_dict()
    assert loaded.assign(history) == segmenter.segments[interactions.user_id[0]]
    expected = rerank.diversify(candidates, segmenter.segments).lists
    for segments in (segmenter, loaded, path):
        assert rerank.diversify(candidates, segments).lists.equals(expected)


def test_previous_labels_are_assigned(tmp_path):
    names = np.array(["jazz", "rock", "folk", "soul"])
    previous = {user: names[user % 4] for user in range(100)} | {9000: "absent"}
    rerank.Segmenter.fit(INTERACTIONS, previous=previous).save(tmp_path / "segmenter")
    segmenter = rerank.Segmenter.load(tmp_path / "segmenter")
    assert [segmenter.assign(range(60 * i, 60 * i + 20)) for i in range(4)] == names.tolist()


def test_extend_keeps_known_users_and_assigns_new_ones(segmenter):
    later = pd.DataFrame({"user_id": [0, 700, 700, 701], "item_id": [200, 61, 62, 10**6]})
    segments = segmenter.extend(later).segments
    assert segments.to_dict() == segmenter.segments.to_dict() | {700: segmenter.assign([61, 62])}
    assert segmenter.extend(INTERACTIONS).segments.equals(segmenter.segments)
    with pytest.raises(rerank.InputError, match="knows no item"):
        segmenter.extend(later[3:])


def test_other_damaged_and_newer_files_raise(tmp_path, segmenter):
    rerank.OnlineReranker().save(tmp_path / "state.npz")
    segmenter.save(path := tmp_path / "segmenter.npz")
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.dumps(json.loads(arrays["header"].tobytes()) | {"version": 2}).encode()
    np.savez(tmp_path / "newer.npz", **arrays | {"header": np.frombuffer(header, np.uint8)})
    np.savez(tmp_path / "short.npz", **arrays | {"item_codes": arrays["item_codes"][1:]})
    path.write_bytes(path.read_bytes()[:1000])
    for name in ("state", "segmenter", "short"):
        with pytest.raises(rerank.InputError, match="damaged, or is not a saved Segmenter"):
            rerank.OnlineReranker(tmp_path / f"{name}.npz")
    with pytest.raises(rerank.InputError, match=r"version 2.*Upgrade"):
        rerank.Segmenter.load(tmp_path / "newer.npz")


def test_segment_command_saves_the_segmenter(tmp_path, monkeypatch, segmenter):
    monkeypatch.chdir(tmp_path)
    INTERACTIONS.to_csv("past.csv", index=False)
    assert CliRunner().invoke(main, "segment past.csv --segmenter model.npz").exit_code == 0
    assert rerank.Segmenter.load("model.npz").segments.tolist() == segmenter.segments.tolist()


def test_version_1_is_loaded():
    segmenter = rerank.Segmenter.load(Path(__file__).parents[1] / "stored/segmenter-v1.npz")
    assert segmenter.segments.to_dict() == {"ann": 0, "bo": 0, "cy": 1}
    assert [segmenter.assign([item]) for item in "abcd"] == [0, 0, 1, None]


def test_encoding_applies_to_the_interactions(tmp_path):
    (tmp_path / "past.csv").write_text("user_id,item_id\nZoë,é\nAnn,a\n", encoding="latin-1")
    segmenter = rerank.Segmenter.fit(tmp_path / "past.csv", 2, encoding="latin-1")
    assert segmenter.assign(["é"]) == segmenter.segments["Zoë"] != segmenter.segments["Ann"]


def test_users_outside_the_embedding_get_their_own_segment():
    isolated = pd.DataFrame({"user_id": range(9000, 9100), "item_id": range(9000, 9100)})
    interactions = pd.concat([make_interactions(40, users=4000), isolated])
    segmenter = rerank.Segmenter.fit(interactions)
    assigned = [segmenter.assign([item]) for item in isolated.item_id]
    assert assigned == segmenter.segments[isolated.user_id].tolist()

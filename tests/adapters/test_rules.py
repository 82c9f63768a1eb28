"""Rules and settings through `wrap`, against `diversify` on all of the model's scores."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import rerank
from tests.cases import to_lists

RANDOM = np.random.default_rng(0)
USERS, ITEMS = 90, 70
SCORES = RANDOM.normal(size=(USERS, 4)) @ RANDOM.normal(size=(4, ITEMS)) + np.arange(ITEMS) / 20
SEEN = RANDOM.random(SCORES.shape) < 0.1
SEEN[:, :2] = False
USER_TABLE = pd.DataFrame(
    {"user_id": range(USERS), "age": np.arange(USERS) % 3, "sex": ["f", "m"] * 45}
)
SEGMENTS = USER_TABLE.set_index("user_id")["age"]
SETTINGS = {"n": 5, "keep": 1, "depth": 12, "loss": 0.2}
UNSEEN = pd.DataFrame(np.argwhere(~SEEN), columns=["user_id", "item_id"]).assign(
    score=SCORES[~SEEN]
)
BEST = UNSEEN.sort_values("score", ascending=False).groupby("user_id")
TOP, RANKS_7_TO_9 = (
    BEST.nth(positions)[["user_id", "item_id"]] for positions in (slice(3), slice(6, 9))
)


def wrap_scores(segments=SEGMENTS, model=SCORES.__getitem__, **options):
    return rerank.wrap(model, sparse.csr_array(SEEN), segments, **SETTINGS | options)


def make_catalogue(**columns):
    return pd.DataFrame({"item_id": range(ITEMS), **columns})


@pytest.mark.parametrize(
    "options",
    [
        {"catalogue": {"item_id": range(50, 70), "blocked": [True] * 20}},
        {"catalogue": make_catalogue(promotable=np.arange(ITEMS) % 2, weight=np.arange(ITEMS) % 3)},
        {"catalogue": make_catalogue(min_audience=3, max_audience=12)},
        {"catalogue": make_catalogue(category=np.arange(ITEMS) % 4), "max_per_category": 1},
        {"exclude": TOP},
        {"activity": pd.Series(np.arange(USERS) % 5 / 4)},
        {"previous": RANKS_7_TO_9},
        {"slots": [2, 4]},
        {"min_reach": 0.3, "head_weight": 1, "max_segment_loss": 0.05},
        {"segments": USER_TABLE, "segment_col": ["age", "sex"], "target": "population"},
    ],
    ids="-".join,
)
def test_wrap_matches_diversify(options):
    wrapped, options = wrap_scores(**options), {"segments": SEGMENTS} | options
    expected = rerank.diversify(UNSEEN, **SETTINGS | options)
    assert (
        to_lists(wrapped.recommend())
        == to_lists(expected.lists)
        != to_lists(wrap_scores().recommend())
    )
    pd.testing.assert_frame_equal(wrapped.result.unmet, expected.unmet)
    assert (wrapped.candidates().groupby("user_id").size() == 12).all()


@pytest.mark.parametrize("as_sparse", [False, True])
def test_pins_are_listed_at_any_rank(as_sparse):
    pins = pd.concat([BEST.nth(1)[:20], BEST.nth(8)[:30], BEST.nth(-1)[20:70]])
    model = (lambda users: sparse.csr_array(SCORES[users])) if as_sparse else SCORES.__getitem__
    wrapped = wrap_scores(model=model, pinned=pins[["user_id", "item_id"]])
    expected = rerank.diversify(
        UNSEEN.assign(pinned=UNSEEN.index.isin(pins.index)), SEGMENTS, **SETTINGS
    )
    assert len(wrapped.recommend().merge(pins)) == len(pins)
    assert to_lists(wrapped.recommend()) == to_lists(expected.lists)
    assert wrapped.candidates().pinned.sum() == len(pins)


def test_pins_outside_the_population_are_ignored():
    lists = wrap_scores(users=[0, 1], pinned=zip([0, 2], [0, 0], strict=True)).recommend()
    assert set(lists.user_id) == {0, 1}
    assert lists.query("pinned")[["user_id", "item_id"]].to_numpy().tolist() == [[0, 0]]


def test_wrap_copies_its_inputs():
    inputs = make_catalogue(max_audience=12.0), RANKS_7_TO_9.copy(), SEGMENTS.copy()
    first, second = (
        wrap_scores(inputs[2], catalogue=inputs[0], previous=inputs[1]) for _ in range(2)
    )
    expected = first.recommend()
    inputs[0].loc[:, "max_audience"], inputs[1].loc[:, "item_id"], inputs[2][:] = 99.0, 0, 0
    pd.testing.assert_frame_equal(second.recommend(), expected)


def test_online_state_has_the_learned_segmenter_and_all_exclusions():
    exclude = [(0, int(TOP.item_id[TOP.user_id == 0].iloc[0])), (USERS, 1)]  # USERS is a new user
    wrapped = wrap_scores(None, exclude=exclude)
    online = rerank.OnlineReranker.from_result(wrapped.result)
    for user, item in exclude:
        others = range(100, 110)
        assert item not in online.rerank(user, [item, *others], np.arange(11.0)[::-1]).item_ids
    online.rerank(USERS + 1, [0], [1.0], history=np.flatnonzero(SEEN[0]))
    assert online.summary.requests_without_segment == 1  # only the request with no history


def test_report_accepts_learned_segments(tmp_path):
    wrap_scores(None).report(tmp_path / "report.html")
    assert f"{USERS} users" in extract_text((tmp_path / "report.html").read_text())


def test_encoding_applies_to_every_table(tmp_path):
    tables = {
        "data": "user_id,item_id\nZoë,thé\nRené,café\n",
        "segments": "user_id,segment\nZoë,été\nRené,été\n",
        "activity": "user_id,activity\nZoë,1\nRené,0.5\n",
        "catalogue": "item_id,blocked\npâté,1\n",
        "exclude": "user_id,item_id\nZoë,café\n",
        **dict.fromkeys(["pinned", "previous", "held_out"], "user_id,item_id\nZoë,crème\n"),
    }
    paths = {name: tmp_path / f"{name}.csv" for name in tables}
    for name, text in tables.items():
        paths[name].write_text(text, encoding="latin-1")
    factors = np.ones((2, 1)), np.array([[4.0], [3.0], [2.0], [1.0]])
    ids = {"user_ids": ["Zoë", "René"], "item_ids": ["thé", "café", "pâté", "crème"]}
    wrapped = rerank.wrap(factors, encoding="latin-1", **paths, **ids)
    assert to_lists(wrapped.recommend()) == {"Zoë": ["crème"], "René": ["thé", "crème"]}


def test_crossed_segments_have_readable_labels():
    assert wrap_scores(USER_TABLE, segment_col=["sex", "age"]).segments[4] == "sex=f, age=1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"catalogue": {"item_id": ["x"], "blocked": [True]}}, "No item in the catalogue"),
        ({"catalogue": make_catalogue(blocked=True)}, "blocks every item"),
        ({"catalogue": make_catalogue(max_audiance=3)}, "nearly 'max_audience'"),
        ({"max_per_category": 1}, "category"),
        ({"pinned": [(0, 0)], "catalogue": {"item_id": [0], "blocked": [True]}}, "also blocked"),
        ({"pinned": [(0, 0)], "items": range(1, ITEMS)}, "not in items="),
        ({"pinned": [(0, 0)], "exclude": [(0, 0)]}, "also excluded"),
        ({"pinned": [tuple(np.argwhere(SEEN)[0])]}, "also seen"),
        ({"pinned": [(0, 0), (0, 999)]}, "does not know the pinned item 999"),
        ({"pinned": {"user_id": [0], "item_id": [999]}}, "does not know the pinned item 999"),
        (
            {"pinned": [(0, 0)], "model": lambda u: np.where(range(ITEMS), SCORES[u], -np.inf)},
            "no score",
        ),
        ({"pinned": UNSEEN[:6]}, "pins"),
        ({"previous": [("x", 0)]}, "No user in the previous lists"),
        ({"segments": None, "segment_col": "age"}, "Give segments too"),
        ({"activity": {0: 1.5}}, "from 0 to 1"),
        ({"activity": {0: 1.0}}, "not in the activity"),
        ({"good_rating": 4}, "good_rating applies to held-out data"),
    ],
)
def test_invalid_rules_raise_input_error(options, message):
    with pytest.raises(rerank.InputError, match=message):
        wrap_scores(**options).recommend()


def test_report_includes_history_titles_and_accuracy(tmp_path):
    titled = make_catalogue(title=[f"Film number {item}" for item in range(ITEMS)])
    held_out = RANKS_7_TO_9.assign(rating=np.arange(len(RANKS_7_TO_9)) % 5)
    wrapped = wrap_scores(catalogue=titled, held_out=held_out, good_rating=3)
    wrapped.report(tmp_path / "wrapped.html")
    history = pd.DataFrame(np.argwhere(SEEN), columns=["user_id", "item_id"])
    wrapped.result.report(
        tmp_path / "whole.html", interactions=history, held_out=held_out, good_rating=3
    )
    wrapped.result.report(tmp_path / "bare.html")
    pages = [(tmp_path / f"{name}.html").read_text() for name in ("wrapped", "whole", "bare")]
    assert extract_text(pages[0]) == extract_text(pages[1]) != extract_text(pages[2])
    assert wrapped.result.summary.accuracy_after.ndcg > 0


def extract_text(page):
    return re.sub(r"<(script|svg).*?</\1>|<[^>]*>", "", page, flags=re.DOTALL)

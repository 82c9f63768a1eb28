"""Hypothesis strategies that generate edge-case inputs."""

import numpy as np
import pandas as pd
from hypothesis import strategies as st

import rerank

SCORES = st.one_of(
    st.integers(-3, 3).map(float),  # ties
    st.floats(-5, 5),
    st.floats(-5, 5),
    st.sampled_from([1e30, -1e30, -9999.0, 1e9, 1e-60, -np.inf, float(np.finfo("float32").min)]),
)


@st.composite
def cases(draw, scores=SCORES):
    """Generate ragged, unsorted candidates and segments that omit every fourth user."""
    rows, user_count = [], draw(st.integers(1, 9))
    for user in range(user_count):
        item_scores = draw(st.dictionaries(st.integers(0, 14), scores, max_size=13))
        rows += [(user, item, score) for item, score in {**item_scores, 15 + user % 2: 0.5}.items()]
    rows.append((0, 17, 0.25))  # a constant score column raises InputError
    segments = {user: draw(st.sampled_from("abc")) for user in range(user_count) if user % 4 != 3}
    return pd.DataFrame(rows, columns=["user_id", "item_id", "score"]), segments


@st.composite
def settings(draw, **fixed):
    n = draw(st.integers(1, 5))
    values = {
        "n": n,
        "keep": draw(st.integers(0, n - 1)),
        "depth": draw(st.integers(n, 15)),
        "q": draw(st.sampled_from([0, 0.5, 1, 1.001, 2, 7, 20])),
        "loss": draw(st.sampled_from([0, 1e-50, 0.01, 0.05, 0.05, 0.1, 0.3, 0.3, 5, 1e40])),
        "max_user_loss": draw(st.sampled_from([None, 0, 0.1, np.inf])),
        "units": draw(st.sampled_from(["relative", "score"])),
        "head_weight": draw(st.sampled_from([0, 0.5, 1])),
        "max_segment_loss": draw(st.sampled_from([None, None, 0.02, 0.5, np.inf])),
        "min_reach": draw(st.sampled_from([0, 0, 0.5, 0.8, 1])),
        "target": draw(st.sampled_from(["even", "population"])),
    }
    slot_positions = st.integers((values | fixed)["keep"] + 1, (values | fixed)["n"])
    values["slots"] = draw(st.none() | st.sets(slot_positions, min_size=1))
    return rerank.Settings(**values | fixed)

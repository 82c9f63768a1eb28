"""Synthetic candidates with ties, discontinuities, short lists and unsegmented users."""

import numpy as np
import pandas as pd

from tests.cases import make_tables

CANDIDATES, SEGMENTS = make_tables(users=1200, items=400, segments=6)
CANDIDATES["score"] = CANDIDATES.score.round(2)
_ranks = CANDIDATES.groupby("user_id").cumcount()
CANDIDATES.loc[(CANDIDATES.user_id % 50 == 1) & (_ranks >= 20), "score"] = -9999
CANDIDATES = CANDIDATES[(CANDIDATES.user_id % 50 != 2) | (_ranks < 4)]
SEGMENTS = SEGMENTS.drop(range(3, 1200, 40))

TOP = CANDIDATES.groupby("user_id").head(10)
_shown = TOP.item_id.value_counts().reindex(range(400), fill_value=0)
_offered = CANDIDATES.item_id.value_counts().reindex(range(400), fill_value=0)
CATALOGUE = pd.DataFrame(
    {
        "item_id": np.arange(400),
        "category": np.arange(400) % 5,
        "blocked": (np.arange(400) % 37 == 0) & (_shown >= 5),
        "promotable": np.arange(400) % 11 != 0,
        "min_audience": np.where((_shown < 5) & (_offered >= 10), 12, 0),
        "max_audience": 250,
    }
).reset_index(drop=True)
EXCLUDE = CANDIDATES[["user_id", "item_id"]].iloc[7::101]
PREVIOUS = CANDIDATES[["user_id", "item_id"]][_ranks[CANDIDATES.index].between(2, 11)]
RULES = {"catalogue": CATALOGUE, "exclude": EXCLUDE, "previous": PREVIOUS}
PINNED = CANDIDATES.assign(
    pinned=(CANDIDATES.index % 211 == 0)
    & ~CANDIDATES.index.isin(EXCLUDE.index)
    & (CANDIDATES.item_id % 37 != 0)
)
ACTIVITY = pd.Series(
    np.random.default_rng(0).beta(0.5, 1, 1200) * (np.arange(1200) % 9 > 0), name="activity"
).rename_axis("user_id")

"""The baseline that fills the last slots of each list with random candidates."""

from typing import Unpack

import numpy as np
import pandas as pd

from rerank.data.candidates import read_candidates
from rerank.data.column_spec import ColumnRef, ColumnSpec, EncodingRef
from rerank.data.sources import Source
from rerank.jit import Array
from rerank.settings import (
    SettingKeywords,
    Settings,
    expand_settings_signature,
    reject_unsupported_settings,
    resolve_settings,
)
from rerank.solver.candidates import RankedCandidates


@expand_settings_signature
def random_slots(
    candidates: Source,
    *,
    settings: Settings | None = None,
    user_col: ColumnRef = None,
    item_col: ColumnRef = None,
    score_col: ColumnRef = None,
    encoding: EncodingRef = None,
    **overrides: Unpack[SettingKeywords],
) -> pd.DataFrame:
    """Keep each user's best `keep` candidates, and fill the other slots at random.

    It uses the settings `n` (default 5), `keep`, `depth` and `seed`, and does not limit loss.

    Returns
    -------
    DataFrame
        Lists with the same columns as those of `diversify`.

    Examples
    --------
    >>> candidates = {"user_id": [1] * 9, "item_id": range(9), "score": range(9)}
    >>> random_slots(candidates, n=5, keep=3).item_id.tolist()[:3]
    [8, 7, 6]
    """
    settings = resolve_settings(settings or Settings(n=5), overrides)
    reject_unsupported_settings(settings, ["slots", "max_per_category"], "random_slots")
    packed = read_candidates(
        candidates, ColumnSpec(user_col, item_col, score_col, encoding=encoding)
    )
    with packed.translate_errors():
        ranked = RankedCandidates(packed.rows, settings)
    base_ranks = sample_random_ranks(ranked.ranked.sizes, settings)
    return packed.build_list_table(ranked.read_selection(base_ranks))


def sample_random_ranks(sizes: Array, settings: Settings) -> Array:
    """Return sorted base ranks, shape (user_count, n), uniformly sampled after the first `keep`."""
    n, keep, random = settings.n, settings.keep, np.random.default_rng(settings.seed)
    ranks = np.tile(np.arange(n, dtype=np.int16), (len(sizes), 1))
    for slot in range(keep, n):  # Floyd's algorithm, for all users at once
        last = np.maximum(sizes, n) - n + slot
        draw = random.integers(keep, last, endpoint=True)
        ranks[:, slot] = np.where((ranks[:, keep:slot] == draw[:, None]).any(axis=1), last, draw)
    return np.sort(ranks)

"""Ratings in a canonical form, and their splits into training and held-out data."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
import pandas as pd
from scipy import sparse

from rerank.data.cells import Column
from rerank.data.column_spec import ColumnSpec
from rerank.data.ids import Ids
from rerank.data.pairs import read_pairs
from rerank.data.segments import Segments
from rerank.data.sources import Source
from rerank.data.table import Table
from rerank.errors import InputError
from rerank.jit import Array
from rerank.segmenting.segment_users import fit_segments
from rerank.validation import validate_choice

type Split = Literal["random", "temporal", "given"]

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Ratings:
    """Row r says that `users[user_indices[r]]` rated `items[item_indices[r]]` as `values[r]`.

    There is one row per pair, sorted by user and item, so no result depends on a file's row order.
    """

    users: Ids
    items: Ids
    user_indices: Array
    item_indices: Array
    values: Array  # all 1 for implicit feedback
    time_ranks: Array | None = None  # indices into `times`
    times: Ids | None = None  # the distinct timestamps, ascending

    def filter_rows(self, mask: Array) -> Self:
        """Return the rows where `mask` is true, without the users and items that have none."""
        user_indices, users = _drop_unused_ids(self.user_indices[mask], self.users)
        item_indices, items = _drop_unused_ids(self.item_indices[mask], self.items)
        time_ranks = None if self.time_ranks is None else self.time_ranks[mask]
        columns = user_indices, item_indices, self.values[mask], time_ranks
        return type(self)(users, items, *columns, self.times)

    def to_matrix(self, values: Array | None = None) -> sparse.csr_array:
        """Return a users x items matrix of `values`, one per row, or by default of ones."""
        values = np.ones(len(self.values), np.float32) if values is None else values
        shape = len(self.users), len(self.items)
        indptr = np.searchsorted(self.user_indices, np.arange(shape[0] + 1)).astype(np.int32)
        return sparse.csr_array((values, self.item_indices, indptr), shape)

    def compute_user_means(self, values: Array) -> Array:
        """Return each user's mean of `values`, which has one entry per row."""
        means: Array = np.bincount(self.user_indices, values) / np.bincount(self.user_indices)
        return means

    def fit_segments(self, k: int | None, seed: int) -> Segments:
        """Cluster the users into `k` segments. With None, X-means chooses the number."""
        return fit_segments(self.to_matrix(), self.users, self.items, k, None, seed)

    def to_frame(self) -> pd.DataFrame:
        """Return the rows as a table of `user_id`, `item_id` and `rating`."""
        users, items = self.users.take(self.user_indices), self.items.take(self.item_indices)
        return pd.DataFrame({"user_id": users, "item_id": items, "rating": self.values})


def read_ratings(source: Source, spec: ColumnSpec) -> Ratings:
    """Read ratings. Of several rows for one pair, keep the latest, or else the highest."""
    pairs = read_pairs(source, "the ratings", spec, is_primary=True)
    table, groups = pairs.table, pairs.groups
    if "score" in table.role_indices:
        table.role_indices["rating"] = table.role_indices.pop("score")
    user_indices, users = groups.get_user_indices(), groups.ids
    item_indices, items = groups.reorder(pairs.items.codes), pairs.items.ids
    values = pairs.get_values("rating", 2)
    values = (np.ones(len(user_indices)) if values is None else values).astype(np.float32)
    time_ranks, times = _rank_timestamps(table)
    time_ranks = None if time_ranks is None else groups.reorder(time_ranks)
    keys = user_indices.astype(np.int64) * len(items) + item_indices
    rows = np.argsort(keys, kind="stable")
    if (is_repeated := np.diff(keys[rows]) == 0).any():
        rows = np.lexsort((values, values if time_ranks is None else time_ranks, keys))
        rows = rows[np.append(~is_repeated, True)]
    time_ranks = None if time_ranks is None else time_ranks[rows]
    columns = user_indices[rows], item_indices[rows], values[rows], time_ranks
    return Ratings(users, items, *columns, times)


def split_ratings(ratings: Ratings, split: Split, given: int, seed: int) -> tuple[Ratings, Ratings]:
    """Return the training ratings and the held-out ratings.

    "random" holds out a fifth of the rows, and "temporal" the latest fifth. "given" samples a
    fifth of the users, and holds out all but `given` ratings of each.
    """
    validate_choice("split", split, get_args(Split.__value__))
    random, row_count = np.random.default_rng(seed), len(ratings.values)
    if split == "random":
        is_held_out = random.random(row_count) < HELD_OUT_SHARE
    elif split == "given":
        is_test_user = random.random(len(ratings.users)) < HELD_OUT_SHARE
        ranks = pd.Series(random.random(row_count)).groupby(ratings.user_indices).rank()
        is_held_out = is_test_user[ratings.user_indices] & (ranks.to_numpy() > given)
    elif (time_ranks := ratings.time_ranks) is not None:
        is_held_out = time_ranks > np.quantile(time_ranks, 1 - HELD_OUT_SHARE, method="lower")
    else:
        raise InputError("A temporal split needs timestamps in every row, as numbers or ISO dates.")
    if is_held_out.all() or not is_held_out.any():
        raise InputError(f"A {split} split of these {row_count:,} ratings leaves one side empty.")
    return ratings.filter_rows(~is_held_out), ratings.filter_rows(is_held_out)


def _rank_timestamps(table: Table) -> tuple[Array, Ids] | tuple[None, None]:
    """Return each row's dense time rank and the distinct times, if all are numbers or ISO dates."""
    if not table.find_column("timestamp", 3):
        return None, None
    try:
        times: Column = pd.Series(table.parse_numbers("timestamp"))
    except InputError:
        column = table.get_column("timestamp")
        times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    ranks, distinct_times = times.factorize(sort=True)
    return (None, None) if ranks.min() < 0 else (ranks, pd.Index(distinct_times))


def _drop_unused_ids(codes: Array, ids: Ids) -> tuple[Array, Ids]:
    is_used = np.bincount(codes, minlength=len(ids)) > 0
    return (np.cumsum(is_used, dtype=np.int32) - 1)[codes], ids[is_used]

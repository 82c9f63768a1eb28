"""Estimation of each user's probability of a visit from past interactions."""

import math
from datetime import timedelta

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from rerank.data.column_aliases import match_columns
from rerank.data.column_spec import ColumnRef, ColumnSpec, EncodingRef
from rerank.data.events import read_timestamps
from rerank.data.pairs import UserItemTable, read_pairs
from rerank.data.sources import Source, read_table
from rerank.errors import InputError, format_value
from rerank.jit import Array

DAY_SECONDS = 86_400


def estimate_activity(
    interactions: Source,
    horizon: str | timedelta = "14D",
    *,
    user_col: ColumnRef = None,
    item_col: ColumnRef = None,
    encoding: EncodingRef = None,
) -> pd.Series:
    """Estimate each user's probability of a visit within `horizon` after the last interaction.

    A visit is a day on which the user has an interaction. A logistic regression on the recency,
    frequency and tenure of visits is fitted to who visited in the last `horizon` of the history,
    and then applied to the whole history.

    Parameters
    ----------
    interactions
        A table with a user id and a timestamp per row, and usually an item id. It must
        span at least twice the horizon.
    horizon
        How long the lists will be served, such as "1D", "2W" or "12h".
    user_col, item_col, encoding
        As in `diversify`.

    Returns
    -------
    Series
        Probabilities indexed by user id, for `activity=`.

    Examples
    --------
    >>> visits = {"daily": range(30), "weekly": range(0, 30, 7), "lapsed": [0, 1]}
    >>> rows = [(user, 1, 1.7e9 + 86_400 * day) for user, days in visits.items() for day in days]
    >>> interactions = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])
    >>> estimate_activity(interactions, "7D").sort_values().index.tolist()
    ['lapsed', 'weekly', 'daily']
    """
    horizon_days = _parse_horizon(horizon)
    pairs = _read_visits(interactions, ColumnSpec(user_col, item_col, encoding=encoding))
    table = pairs.table
    if (timestamps := read_timestamps(pairs)) is None:
        raise InputError(
            f"No timestamp column in {table.description}: {table.describe_columns()}. Estimating "
            "activity requires a column named timestamp."
        )
    ages = (timestamps.max() - pairs.groups.reorder(timestamps)) / DAY_SECONDS
    if ages.max() < 2 * horizon_days - min(horizon_days, 1):
        raise InputError(
            f"The history in {table.description} is too short: it spans {ages.max():.3g} days; "
            f"expected twice horizon={format_value(horizon)}. Give more, or a shorter horizon."
        )
    # Count back from the last interaction in periods of at most a day that divide the horizon.
    period_count = math.ceil(horizon_days)
    periods = (ages * (period_count / horizon_days)).astype(np.int64)
    stride = periods.max() + 1
    visits = np.unique(pairs.groups.get_user_indices().astype(np.int64) * stride + periods)
    users, periods = np.divmod(visits, stride)
    ages = (periods + 0.5) / period_count  # in horizons

    is_past = ages > 1
    train_users, train_features = _compute_features(users[is_past], ages[is_past] - 1)
    labels = np.isin(train_users, users[~is_past])
    if not labels.any() or ages[is_past].min() > 2:
        end = pd.Timestamp(round(timestamps.max()), unit="s")
        raise InputError(
            f"In {table.description}, no user returns within twice horizon={format_value(horizon)} "
            f"of the last timestamp, {end}. Check that timestamp, or give a longer horizon."
        )
    activity = _predict_visits(train_features, labels, _compute_features(users, ages)[1])
    return pd.Series(activity, pairs.groups.ids.rename("user_id"), name="activity")


def _parse_horizon(horizon: str | timedelta) -> float:
    """Return `horizon` in days. A bare number is rejected, as pandas reads it as nanoseconds."""
    try:
        days = pd.Timedelta(horizon) / pd.Timedelta(days=1)
    except TypeError, ValueError:
        days = math.nan
    if not (isinstance(horizon, str | timedelta | np.timedelta64) and days * DAY_SECONDS >= 60):
        raise InputError(
            f"horizon is {format_value(horizon)}; expected a duration of at least a minute, such "
            "as '14D' or '12h'."
        )
    return days


def _read_visits(source: Source, spec: ColumnSpec) -> UserItemTable:
    """Read interactions, or a table of visits that has timestamps and no item column."""
    if not isinstance(source, UserItemTable):
        source = table = read_table(source, "the interactions", spec)
        has_items = spec.item or match_columns("item", table.names)
        if match_columns("timestamp", table.names) and not has_items:
            table.select_columns(user=spec.user)
            table.require_column("user")
            return UserItemTable(table)
    return read_pairs(source, "the interactions", spec, is_primary=True)


def _compute_features(users: Array, ages: Array) -> tuple[Array, Array]:
    """Return the distinct `users` and their features, from visits sorted by user and then age."""
    starts = np.flatnonzero(np.diff(users, prepend=-1))
    ends = np.append(starts[1:], len(users))
    decayed_counts = np.add.reduceat(np.exp(-ages / 2), starts)
    features = decayed_counts, ends - starts - 1, ages[starts], ages[ends - 1]
    return users[starts], np.log1p(np.column_stack(features))


def _predict_visits(train_features: Array, labels: Array, features: Array) -> Array:
    """Fit a logistic regression to the boolean `labels`, and return its probabilities."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    if labels.all():
        return np.ones(len(features))
    with threadpool_limits(1):  # the rounding of BLAS sums varies with the thread count
        model = LogisticRegression(solver="newton-cholesky").fit(train_features, labels)
        return np.asarray(model.predict_proba(features)[:, 1])

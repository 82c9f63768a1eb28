"""The columns of an event log: timestamps, request ids and impression counts.

Every array has one entry per row, in the table's row order.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from rerank.data.cells import TEXT_DTYPE, to_arrow_text
from rerank.data.ids import encode_ids
from rerank.data.pairs import UserItemTable
from rerank.data.table import Table
from rerank.jit import Array

_TIME_PATTERN = re.compile(r"\d{9,}(\.\d+)?|\d{4}-\d\d-\d\d.*")
# Unix time in seconds is below this until the year 5138, and in milliseconds above it since 1973.
_MAX_SECONDS = 1e11


@dataclass(frozen=True)
class ImpressionLog:
    """A table in which each row counts, multiplied by its `impressions`."""

    pairs: UserItemTable
    impressions: Array | None

    @cached_property
    def timestamps(self) -> Array | None:
        """The result of `read_timestamps`."""
        return read_timestamps(self.pairs)

    @cached_property
    def visit_codes(self) -> Array | None:
        """Integers that are equal for the rows of one visit, or None if visits are not delimited.

        A visit is a cell that held a whole list, else a request id, else a user and a timestamp.
        """
        table = self.pairs.table
        if table.source_rows is not None:
            return table.source_rows
        if table.find_column("request_id"):
            return encode_ids(table, "request_id").codes
        if self.timestamps is None:
            return None
        time_codes, times = pd.factorize(self.timestamps)
        users = encode_ids(table, "user").codes
        return np.asarray(pd.factorize(users.astype(np.int64) * len(times) + time_codes)[0])


def read_impression_log(pairs: UserItemTable) -> ImpressionLog | None:
    """Return `pairs` as a log, or None if it has no request id, timestamp or impression count."""
    return ImpressionLog(pairs, read_impression_counts(pairs)) if pairs.table.is_log else None


def read_impression_counts(pairs: UserItemTable) -> Array | None:
    """Return the `impressions` column as float64, or None if there is none."""
    if not (table := pairs.table).find_column("impressions"):
        return None
    counts = table.parse_counts("impressions")
    table.validate_cells("impressions", np.isfinite(counts) & (counts >= 0), "a count of 0 or more")
    return counts


def read_timestamps(pairs: UserItemTable) -> Array | None:
    """Return the timestamps as float64 seconds since the Unix epoch, or None if there are none.

    Accepts datetimes, ISO 8601 text (UTC by default), YYYYMMDD[hhmmss], and Unix time in seconds,
    milliseconds, microseconds or nanoseconds.
    """
    table = pairs.table
    unnamed = () if table.has_header else table.get_unused_indices()
    indices = (index for index in unnamed if all(map(_TIME_PATTERN.fullmatch, table.sample(index))))
    if not table.find_column("timestamp", next(indices, None)):
        return None
    is_number = table.is_numeric("timestamp")
    seconds = _parse_numeric_times(table) if is_number else _parse_dates(table)
    expected = "an ISO 8601 time, such as 2024-05-31 or 2024-05-31T18:00:00Z, or a Unix time"
    table.validate_cells("timestamp", np.isfinite(seconds), expected)
    return seconds


def _parse_numeric_times(table: Table) -> Array:
    values = table.parse_numbers("timestamp").astype(float)
    low, high = np.nanmin(values), np.nanmax(values)
    for scale, pattern in ((1, "%Y%m%d"), (10**6, "%Y%m%d%H%M%S")):
        if 1900_0101 * scale <= low and high < 2200_0101 * scale and not (values % 1).any():
            text = pd.Index(values.astype(int)).astype(TEXT_DTYPE)
            return _to_seconds(pd.to_datetime(text, format=pattern, errors="coerce"))
    if low >= 30_000 and high < 60_000:  # probably a spreadsheet's serial days, not seconds
        return np.full(len(values), np.nan)
    units = (1000**power for power in range(4) if high < _MAX_SECONDS * 1000**power)
    return np.asarray(values / next(units, np.nan))


def _parse_dates(table: Table) -> Array:
    if (column := table.get_column("timestamp")).dtype.kind == "M":
        return _to_seconds(column)
    for time_zone in ("UTC", None):  # Arrow is faster, but needs an offset in all cells or in none
        with suppress(pa.ArrowInvalid):
            times = to_arrow_text(column).cast(pa.timestamp("us", time_zone))
            return _to_seconds(times.to_pandas())
    text = column.astype(TEXT_DTYPE).str.strip().str.removesuffix(" UTC")  # as BigQuery writes it
    return _to_seconds(pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce"))


def _to_seconds(times: pd.Series[pd.Timestamp] | pd.DatetimeIndex) -> Array:
    index = pd.DatetimeIndex(times)
    elapsed = (index.tz_convert(None) if index.tz else index).to_numpy() - np.datetime64(0, "s")
    return np.asarray(elapsed / np.timedelta64(1, "s"))

"""The limits on input."""

MAX_SEGMENTS = 1_000
MAX_DEPTH = 1_000
MAX_ORDER = 20
MAX_SEED = 2**32 - 1
# A lower activity counts as 0, since it would be lost in the rounding error of an audience size.
MIN_ACTIVITY = 1e-9
# Candidates are indexed with 32-bit integers.
MAX_CANDIDATES = 2**31 - 1

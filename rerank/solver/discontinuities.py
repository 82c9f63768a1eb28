"""Kernels that find a user's eligible candidates, and the spread of their scores.

A *score discontinuity* is a gap between adjacent scores so large that it must come from a mask or
a boost, such as -9999 or +1e9, and not from the model. No swap crosses one.
"""

import math

from rerank.jit import Array, inlined, to_unsigned

DISCONTINUITY_RATIO = 10


@inlined
def find_eligible_range(scores: Array, begin: int, end: int, nth: int) -> tuple[int, int]:
    """Narrow a range of descending scores until it holds index `nth` and no discontinuity."""
    while end - begin > 1 and _can_have_discontinuity(scores, begin, end):
        threshold = _find_gap_threshold(scores, begin, end)
        if threshold == math.inf:
            break
        for index in range(begin + 1, end):
            if scores[index - 1] - scores[index] > threshold:
                begin, end = (index, end) if index <= nth else (begin, min(end, index))
    return begin, end


@inlined
def _can_have_discontinuity(scores: Array, begin: int, end: int) -> bool:
    """Rule out a discontinuity for most scores, in one loop that vectorises.

    With one or two discontinuities, the largest gap exceeds 10/21 of the range. With more, the
    other gaps add up to less than 1/30 of the range, and are at least as many. Then consider the
    gaps from `unit` to 10 * `unit`. Either none of them is a discontinuity, so that they are few;
    or one is, and so is every gap above `unit`, so that most gaps are below `unit`.
    """
    score_range, count = scores[begin] - scores[end - 1], end - begin
    unit = score_range / (DISCONTINUITY_RATIO * count)
    above_unit = above_ten_units = dominant = 0
    for index in range(to_unsigned(begin + 1), to_unsigned(end)):
        gap = scores[index - to_unsigned(1)] - scores[index]
        above_unit += gap > unit
        above_ten_units += gap > DISCONTINUITY_RATIO * unit
        dominant += gap > 0.45 * score_range
    return dominant > 0 or 3 * (above_unit - above_ten_units) <= count or 2 * above_unit <= count


@inlined
def _find_gap_threshold(scores: Array, begin: int, end: int) -> float:
    """Return a value that exactly the discontinuities exceed, or inf if there is none."""
    threshold = 0.0
    while True:
        small_sum, small_count, large_count, least_large = 0.0, 0, 0, math.inf
        for index in range(to_unsigned(begin + 1), to_unsigned(end)):
            gap = scores[index - to_unsigned(1)] - scores[index]
            is_large = gap > threshold
            small_sum += 0.0 if is_large else gap
            small_count += (gap > 0) & (not is_large)
            large_count += is_large
            least_large = min(least_large, gap if is_large else math.inf)
        if large_count == 0:
            return _find_mask_threshold(scores, begin, end)
        required_count = large_count if large_count > 2 else large_count - 1
        if least_large > DISCONTINUITY_RATIO * small_sum and small_count >= required_count:
            return threshold
        threshold = max(DISCONTINUITY_RATIO * small_sum, least_large)


@inlined
def _find_mask_threshold(scores: Array, begin: int, end: int) -> float:
    """Return the sum of the other gaps if the gap above a tied minimum exceeds it, or else inf."""
    index = end - 1
    while index > begin and scores[index - 1] == scores[end - 1]:
        index -= 1
    if begin < index < end - 1:
        other_gaps: float = scores[begin] - scores[index - 1]
        if scores[index - 1] - scores[index] > other_gaps:
            return other_gaps
    return math.inf


@inlined
def compute_spread(scores: Array, begin: int, end: int) -> float:
    """Return the unit of relative loss: the gap in scores without the best and worst tenth."""
    if end > begin:
        for trim in ((end - begin) // 10, 0):
            gap: float = scores[begin + trim] - scores[end - 1 - trim]
            if gap > 0:
                return gap
    return 1.0  # nothing can be lost, so any unit will do

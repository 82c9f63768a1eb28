"""Reference implementation of the metrics and the solver, independent of the package."""

import math
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import combinations, pairwise, product
from statistics import fmean


def compute_hill_number(counts, q, population_shares=None):
    """Return the order-`q` Hill number of `counts`, relative to `population_shares` if set."""
    counts = dict(enumerate(counts)) if not isinstance(counts, dict) else counts
    size = math.fsum(counts.values())
    pairs = [
        (
            count / size,
            max(count, 1)
            / size
            / (len(population_shares) * population_shares[segment] if population_shares else 1),
        )
        for segment, count in counts.items()
        if count > 0
    ]
    if not pairs:
        return 0.0
    if q == 1:
        return math.exp(-sum(share * math.log(ratio) for share, ratio in pairs))
    return sum(share * ratio ** (q - 1) for share, ratio in pairs) ** (1 / (1 - q))


def count_audiences(lists, segments, activity=None):
    counts = defaultdict(Counter)
    for user, items in lists.items():
        if segments.get(user) is not None:
            for item in items:
                counts[item][segments[user]] += 1 if activity is None else activity[user]
    return counts


def compute_total_diversity(
    lists, segments, q=1, weight=lambda item: 1, target="even", activity=None
):
    population = +count_audiences({u: ["all"] for u in lists if lists[u]}, segments, activity)[
        "all"
    ]
    population_shares = {
        segment: count / population.total() for segment, count in population.items()
    }
    return sum(
        weight(item)
        * compute_hill_number(counts, q, population_shares if target == "population" else None)
        for item, counts in count_audiences(lists, segments, activity).items()
    )


def compute_sizes(lists, segments, activity=None):
    return Counter({i: c.total() for i, c in count_audiences(lists, segments, activity).items()})


def make_weight_function(top, segments, head_weight, activity=None):
    top_sizes = +compute_sizes(top, segments, activity)
    return lambda item: 1 - head_weight + head_weight * top_sizes[item] / fmean(top_sizes.values())


def compute_objective(lists, top, segments, settings, activity=None):
    weight = make_weight_function(top, segments, settings.head_weight, activity)
    return compute_total_diversity(lists, segments, settings.q, weight, settings.target, activity)


def rank_candidates(candidates, depth=60):
    """Convert (user, item, score) rows to {user: {item: score}}, by descending score."""
    scores_by_user = defaultdict(dict)
    for user, item, score in sorted(candidates, key=lambda row: (-row[2], row[1])):
        if score > -3.4e38 and len(scores_by_user[user]) < depth:
            scores_by_user[user][item] = score
    return dict(scores_by_user)


def find_discontinuities(scores):
    """Return the indices of the descending `scores` that lie directly below a discontinuity."""
    gaps = sorted(((a - b, index) for index, (a, b) in enumerate(pairwise(scores), 1)))[::-1]
    for k in range(len(gaps), 0, -1):
        (gap, index), smaller_gaps = gaps[k - 1], [size for size, _ in gaps[k:] if size > 0]
        is_tied_minimum = scores[index] == scores[-1] and index < len(scores) - 1
        ratio = 1 if k == 1 and is_tied_minimum else 10
        if gap > ratio * math.fsum(smaller_gaps) and len(smaller_gaps) >= {1: 0, 2: 1}.get(k, k):
            return sorted(index for _, index in gaps[:k])
    return []


def find_eligible(item_scores, n):
    """Return the candidates that no score discontinuity separates from the one at rank `n`."""
    items = list(item_scores)
    nth = items[min(n, len(items)) - 1]
    while boundaries := find_discontinuities([item_scores[item] for item in items]):
        parts = [items[a:b] for a, b in pairwise([0, *boundaries, len(items)])]
        items = next(part for part in parts if nth in part)
    return {item: item_scores[item] for item in items}


def compute_spread(item_scores):
    scores = list(item_scores.values())
    middle = scores[len(scores) // 10 : len(scores) - len(scores) // 10]
    return (middle[0] - middle[-1]) or (scores[0] - scores[-1]) or 1


def compute_loss(item_scores, items, units="relative"):
    top = list(item_scores)[: len(items)]
    gap = math.fsum(
        [item_scores[item] for item in top] + [-item_scores[item] for item in items]
    ) / len(items)
    return (
        gap / compute_spread(find_eligible(item_scores, len(items))) if units == "relative" else gap
    )


def check_list(item_scores, items, settings, pins=()):
    """Assert the invariants of one list, and return its loss."""
    n, others = settings.n, {item: score for item, score in item_scores.items() if item not in pins}
    top = [*pins, *list(others)[: n - len(pins)]]
    assert len(items) == len(set(items)) == min(n, len(item_scores))
    assert {*pins, *list(item_scores)[: settings.keep]} <= set(items) <= set(item_scores)
    promoted, ordered = (
        [i for i in item_scores if i in items and i not in top],
        [i for i in item_scores if i in items],
    )
    if settings.slots:
        assert len(promoted) <= len(settings.slots)
        ordered = [item for item in ordered if item in top]
        for position, item in zip(settings.slots, promoted, strict=False):
            ordered.insert(position - 1, item)
    assert items == ordered
    if not promoted:
        return 0.0
    gap = math.fsum(
        [item_scores[item] for item in top] + [-item_scores[item] for item in items]
    ) / len(items)
    if settings.units == "score":
        return gap
    eligible = find_eligible(others, n - len(pins))
    assert set(top) ^ set(items) <= set(eligible)
    return gap / compute_spread(eligible)


def check_invariants(scores_by_user, segments, lists, settings, activity=None):
    """Assert the invariants of a batch's lists, and return the mean loss."""
    top = {user: list(item_scores)[: settings.n] for user, item_scores in scores_by_user.items()}
    assert set(lists) == set(scores_by_user)
    losses = {
        user: check_list(item_scores, lists[user], settings)
        for user, item_scores in scores_by_user.items()
    }
    for user in scores_by_user:
        if segments.get(user) is None or (activity is not None and activity[user] == 0):
            assert lists[user] == top[user]
    mean_loss = check_loss_limits(losses, segments, settings, activity)
    list_sizes = compute_sizes(lists, segments, activity)
    for item, top_size in compute_sizes(top, segments, activity).items():
        assert list_sizes[item] >= settings.min_reach * top_size - 1e-9
    before, after = (
        compute_objective(each, top, segments, settings, activity) for each in (top, lists)
    )
    assert after >= before * (1 - 1e-9)
    return mean_loss


def check_loss_limits(losses, segments, settings, activity=None):
    """Assert the three limits on the users' `losses`, and return the mean."""
    members = defaultdict(list)
    for user in losses:
        if segments.get(user) is not None:
            members[segments[user]].append(user)

    def compute_mean(users):
        user_weights = [1 if activity is None else activity[user] for user in users]
        return fmean([losses[user] for user in users], user_weights) if any(user_weights) else 0

    users = [user for group in members.values() for user in group]
    user_limit, segment_limit = settings.max_user_loss, settings.max_segment_loss
    assert max(map(losses.get, users)) <= (3 * settings.loss if user_limit is None else user_limit)
    assert max(map(compute_mean, members.values())) <= (
        settings.loss if segment_limit is None else segment_limit
    )
    assert compute_mean(users) <= settings.loss
    return compute_mean(users)


def run_naive_greedy(scores_by_user, segments, settings, activity=None):
    """Run the threshold greedy with a multiplier decay of 0.9 and no cached marginals."""
    n, keep, q, loss = settings.n, settings.keep, settings.q, settings.loss
    activity = activity or dict.fromkeys(scores_by_user, 1)
    top = {user: list(item_scores)[:n] for user, item_scores in scores_by_user.items()}
    lists, counts = (
        {user: list(items) for user, items in top.items()},
        count_audiences(top, segments, activity),
    )
    weight = make_weight_function(top, segments, settings.head_weight, activity)
    top_sizes, user_losses = (
        compute_sizes(top, segments, activity),
        dict.fromkeys(scores_by_user, 0.0),
    )
    population = count_audiences(dict.fromkeys(scores_by_user, ("all",)), segments, activity)["all"]
    population_shares = {
        segment: count / population.total() for segment, count in population.items()
    }
    population_shares = population_shares if settings.target == "population" else None
    baseline, multiplier = compute_objective(top, top, segments, settings, activity), 2000.0

    def compute_change(item, segment, change):
        before = counts[item]
        if before.total() + change < settings.min_reach * top_sizes[item] - 1e-9:
            return -math.inf
        after = compute_hill_number(
            {**before, segment: round(before[segment] + change, 12)}, q, population_shares
        )
        return weight(item) * (after - compute_hill_number(before, q, population_shares))

    def compute_gain():
        return compute_objective(lists, top, segments, settings, activity) - baseline

    while multiplier * loss * population.total() > 0.02 * compute_gain():
        for user, item_scores in scores_by_user.items():
            segment, eligible, step = segments[user], find_eligible(item_scores, n), activity[user]
            while step:
                segment_cost = sum(
                    user_losses[u] * activity[u] for u in scores_by_user if segments[u] == segment
                )
                segment_budget = loss * population[segment] - segment_cost
                budget = min(3 * loss - user_losses[user], segment_budget / step)
                gains = {
                    i: compute_change(i, segment, step) for i in eligible if i not in lists[user]
                }
                removable = [i for i in lists[user] if i in eligible and i not in top[user][:keep]]
                changes = {item: compute_change(item, segment, -step) for item in removable}
                swaps = [
                    (gains[new] + changes[old] - multiplier * step * cost, cost, old, new)
                    for old, new in product(changes, gains)
                    if (
                        cost := (item_scores[old] - item_scores[new])
                        / (n * compute_spread(eligible))
                    )
                    <= budget
                ]
                if not swaps or max(swaps)[0] <= 1e-9:
                    break
                _, cost, old, new = max(swaps)
                lists[user][lists[user].index(old)] = new
                counts[old][segment] = round(counts[old][segment] - step, 12)
                counts[new][segment] += step
                user_losses[user] += cost
        multiplier *= 0.9
    return lists


def find_optimum(scores_by_user, segments, settings):
    """Return the maximum objective of lists that satisfy the invariants, by exhaustive search."""
    n, keep, best = settings.n, settings.keep, 0.0
    top = {user: list(item_scores)[:n] for user, item_scores in scores_by_user.items()}
    options = [
        [
            items
            for rest in combinations(list(item_scores)[keep:], n - keep)
            if compute_loss(item_scores, items := [*list(item_scores)[:keep], *rest])
            <= settings.user_ceiling
        ]
        for item_scores in scores_by_user.values()
    ]
    for choice in product(*options):
        lists = dict(zip(scores_by_user, choice, strict=True))
        if (value := compute_objective(lists, top, segments, settings)) > best:
            with suppress(AssertionError):
                check_invariants(scores_by_user, segments, lists, settings)
                best = value
    return best

"""Users' lists during a search, and the rules that apply to a single list."""

from typing import NamedTuple

import numpy as np

from rerank.errors import InputError
from rerank.jit import Array, inlined, to_unsigned
from rerank.settings import Settings
from rerank.solver.constraints import CategorySets, ItemRules

INFINITY = np.float32(np.inf)
ALLOWED, NO_FREE_SLOT, CATEGORY_FULL = range(3)


class CandidateLists(NamedTuple):
    """Users' ranked candidates and lists. User u has `sizes[u]` candidates from `offsets[u]` on."""

    offsets: Array
    sizes: Array
    items: Array
    costs: Array  # infinite while the candidate is listed, so that it cannot enter twice
    listed: Array  # base ranks, (user_count, n). Slot s holds s, or the candidate that replaced it
    listed_costs: Array


class ListRules(NamedTuple):
    """The rules on single lists. Kernels that get None instead are compiled without them."""

    max_promoted: int
    max_per_category: int
    categories: Array  # each item's category set, or -1; empty without `max_per_category`
    category_sets: CategorySets
    true_costs: Array  # empty unless the lists' costs include the bonus for previous lists


def make_list_rules(
    settings: Settings, item_rules: ItemRules | None, has_previous: bool
) -> ListRules | None:
    """Return the rules on single lists, or None if there is none. `true_costs` is left empty."""
    if not (settings.slots or settings.max_per_category or has_previous):
        return None
    if item_rules is None or not settings.max_per_category:
        item_rules = ItemRules.create_empty(0)
    category_sets = item_rules.category_sets
    if len(category_sets.indptr) == 0:
        indptr = np.arange(item_rules.categories.max(initial=-1) + 2, dtype=np.int32)
        category_sets = CategorySets(indptr, indptr[:-1])
    return ListRules(
        max_promoted=len(settings.slots) if settings.slots else settings.n,
        max_per_category=settings.max_per_category or settings.n,
        categories=item_rules.categories.astype(np.int32),
        category_sets=CategorySets(*(array.astype(np.int32) for array in category_sets)),
        true_costs=np.empty(0, np.float32),
    )


def validate_categories(settings: Settings, categories: Array) -> None:
    """Raise `InputError` if `max_per_category` is set and no item has a category."""
    if settings.max_per_category and categories.max(initial=-1) < 0:
        raise InputError("max_per_category needs a catalogue that gives the items a category.")


@inlined
def insert_candidate(lists: CandidateLists, user: int, slot: int, rank: int) -> None:
    """Put the candidate of base rank `rank` into `slot` of the user's list."""
    candidate = to_unsigned(lists.offsets[user] + rank)
    lists.listed[user, slot], lists.listed_costs[user, slot] = rank, lists.costs[candidate]
    lists.costs[candidate] = INFINITY


@inlined
def get_listed_item(lists: CandidateLists, user: int, slot: int) -> int:
    """Return the item in `slot` of the user's list."""
    item: int = lists.items[to_unsigned(lists.offsets[user] + lists.listed[user, slot])]
    return item


@inlined
def compute_swap_cost(
    lists: CandidateLists, rules: ListRules | None, user: int, slot: int, candidate: int
) -> float:
    """Return the cost, without any bonus, of putting `candidate` into `slot`."""
    entering = lists.costs[to_unsigned(candidate)]
    leaving = lists.listed_costs[user, to_unsigned(slot)]
    if rules is not None and len(rules.true_costs) > 0:
        entering = rules.true_costs[to_unsigned(candidate)]
        leaving = rules.true_costs[lists.offsets[user] + lists.listed[user, slot]]
    return np.float64(entering) - np.float64(leaving)


@inlined
def find_broken_rule(
    lists: CandidateLists, rules: ListRules | None, user: int, slot: int, candidate: int
) -> int:
    """Return the rule that putting `candidate` into `slot` would break, or ALLOWED."""
    if rules is not None:
        n = lists.listed.shape[1]
        adds_promotion = candidate - lists.offsets[user] >= n and lists.listed[user, slot] < n
        if adds_promotion and count_promoted(lists, user) >= rules.max_promoted:
            return NO_FREE_SLOT
        if len(rules.categories) > 0:
            for index in _get_category_range(rules, lists.items[to_unsigned(candidate)]):
                category = rules.category_sets.members[index]
                if _has_category(rules, get_listed_item(lists, user, slot), category):
                    continue  # the swap leaves this category's count unchanged
                count = 0
                for other_slot in range(to_unsigned(n)):
                    count += _has_category(
                        rules, get_listed_item(lists, user, other_slot), category
                    )
                if count >= rules.max_per_category:
                    return CATEGORY_FULL
    return ALLOWED


@inlined
def _get_category_range(rules: ListRules, item: int) -> range:
    """Return the indices of the item's categories in `rules.category_sets.members`."""
    category_set, indptr = rules.categories[item], rules.category_sets.indptr
    return range(indptr[max(category_set, 0)], indptr[category_set + 1])


@inlined
def _has_category(rules: ListRules, item: int, category: int) -> bool:
    is_member = False
    for index in _get_category_range(rules, item):
        is_member |= rules.category_sets.members[to_unsigned(index)] == category
    return is_member


@inlined
def count_promoted(lists: CandidateLists, user: int) -> int:
    """Return the number of items in the user's list that are not in their top n."""
    count, n = 0, lists.listed.shape[1]
    for slot in range(n):
        count += lists.listed[user, slot] >= n
    return count

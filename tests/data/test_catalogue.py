import gzip
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rerank
from rerank.benchmarking.datasets import generate_ratings
from rerank.data.catalogue import read_catalogue
from rerank.data.column_spec import ColumnSpec


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"min_audience": [5, 0], "max_audience": [4, 9]}, "item 1 has a min_audience above"),
        ({"blocked": [False, True], "min_audience": [1, 1]}, "item 2 is blocked, and yet"),
        ({"weight": [1, -1]}, "weight of item 2 is -1, which is not from 0"),
        ({"weight": [1, float("inf")]}, "is inf, which is not from 0"),
        ({"max_audience": [2.5, 1]}, "not a number of users"),
        ({"min_audience": [float("inf"), 1]}, "not a number of users"),
        ({"blocked": ["maybe", "no"]}, "blocked"),
        ({"max_audiance": [1, 1]}, "nearly 'max_audience'"),
        ({"Is Blocked": [1, 1]}, "nearly 'blocked'"),
        ({"item_id": [1, 1], "weight": [1, 2]}, "two rows that differ in weight"),
        ({"item_id": ["a", "b"], "blocked": [1, 0]}, "No item in the catalogue"),
        ({"colour": ["red", "blue"]}, "'colour'. Expected a header with item_id and any of"),
        ({"title": ["a", "b"], "banned": [1, 0]}, "'banned' would be ignored.*'blocked'"),
        ({"title": ["a", "b"], "max_users": [9, 9]}, "nearly 'max_audience'"),
        ({"max_audience": ["1.000", "250"]}, "'1.000', which is not a number with no thousands"),
        ({"min_audience": ["2,500", "3"]}, "no thousands separator"),
    ],
)
def test_invalid_catalogue_is_rejected(candidates, segments, columns, message):
    with pytest.raises(rerank.InputError, match=message):
        rerank.diversify(candidates, segments, catalogue={"item_id": [1, 2]} | columns)


@pytest.mark.parametrize("rule", ["catalogue", "exclude"])
def test_blocked_or_excluded_pin_is_rejected(candidates, segments, rule):
    item = candidates.item_id[5]
    given = {"catalogue": {"item_id": [item], "blocked": [1]}, "exclude": [(0, item)]}
    with pytest.raises(rerank.InputError, match=f"user 0, item {item} is pinned"):
        rerank.diversify(
            candidates.assign(pinned=candidates.index == 5), segments, **{rule: given[rule]}
        )


def test_saved_catalogue_gives_the_same_lists(tmp_path, candidates, segments):
    first, second, third = candidates.item_id.value_counts().index[:3]
    (tmp_path / "items.csv").write_text(
        "Stock list\nID;Title;Height;BLOCKED;Promotable;Max Audience;Weight\n"
        f"{first};One;3;Yes;;;\n;;;;;;\n{second};Two;4;;FALSE;;0,5\n{third};;5;no;true;70;\n"
    )
    catalogue = {
        "item_id": [first, second, third],
        "blocked": [True, False, False],
        "promotable": [True, False, True],
        "max_audience": [None, None, 70],
        "weight": [1, 0.5, 1],
    }
    saved, clean = (
        rerank.diversify(candidates, segments, catalogue=each).lists
        for each in (tmp_path / "items.csv", catalogue)
    )
    pd.testing.assert_frame_equal(saved, clean)
    assert first not in set(clean.item_id)


def test_exclude_may_be_empty_but_not_mismatched(tmp_path, candidates, segments):
    (tmp_path / "none.csv").write_text("user_id,item_id\n")
    expected = rerank.diversify(candidates, segments).lists
    for empty in ([], tmp_path / "none.csv", [(0, 9999)], [(9999, 1)]):
        assert rerank.diversify(candidates, segments, exclude=empty).lists.equals(expected)
    for other in ([("ann", 1)], [(0, f"item {number}") for number in range(20)]):
        with pytest.raises(rerank.InputError, match="Use the same"):
            rerank.diversify(candidates, segments, exclude=other)


def test_dating_example_lowers_the_largest_audience(tmp_path, monkeypatch):
    generate_ratings(300, 120, 6000).iloc[:, :3].to_csv(
        tmp_path / "r.dat", header=False, index=False
    )
    monkeypatch.setattr("sys.argv", ["dating.py", str(tmp_path / "r.dat")])
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples/dating.py"))
    top, capped = names["candidates"].query("rank <= 10"), names["capped"].lists
    assert capped.item_id.value_counts().max() < top.item_id.value_counts().max()
    assert not (capped.user_id == capped.item_id).any()


def get_category_sets(source, **options):
    rules = read_catalogue(source, ColumnSpec(**options)).rules
    indptr, members = rules.category_sets
    sets = np.split(members, indptr[1:-1]) if len(indptr) else [[k] for k in range(9)]
    return [set(sets[index]) if index >= 0 else set() for index in rules.categories]


@pytest.mark.parametrize(
    "cells",
    [
        [["Art", "Toys"], ["Toys"], [], None],
        [np.array([2, 1]), (2,), "", np.nan],
        ["Art|Toys", "Toys", "", None],
        ["Toys, Art", "Toys", " ", "null"],
        ["['Art', 'Toys']", '["Toys"]', "[]", ""],
    ],
)
@pytest.mark.parametrize(
    "convert",
    [
        dict,
        lambda table: pa.table(table) if isinstance(table["category"][1], list | str) else table,
    ],
)
def test_list_valued_categories_are_read(cells, convert):
    sets = get_category_sets(convert({"item_id": [1, 2, 3, 4], "category": cells}))
    assert sets == [{0, 1}, {1}, set(), set()]


def test_comma_in_a_category_name_is_not_a_separator():
    assert get_category_sets({"item_id": [1, 2], "category": ["Home, Garden", "Toys"]}) == [
        {0},
        {1},
    ]


def test_max_per_category_counts_each_category(candidates, segments):
    items = candidates.item_id.unique()
    categories = {item: [f"a{item % 5}", f"b{item % 4}"] for item in items}
    catalogue = {"item_id": items, "category": list(categories.values())}

    def count_categories(**options):
        lists = rerank.diversify(candidates, segments, catalogue=catalogue, **options).lists
        rows = lists.assign(category=lists.item_id.map(categories)).explode("category")
        return rows.groupby(["user_id", "category"]).size()

    limit = count_categories(loss=0).clip(lower=3)
    assert (
        count_categories(max_per_category=3)
        .sub(limit.reindex(count_categories(max_per_category=3).index, fill_value=3))
        .max()
        == 0
    )
    assert count_categories().sub(limit, fill_value=3).max() > 0


def test_movielens_catalogue_is_read_with_its_encoding(tmp_path):
    text = "1::Les Misérables (1995)::Drama|Musical\n2::Heat (1995)::Drama\n"
    (path := tmp_path / "movies.dat").write_bytes(text.encode("latin-1"))
    catalogue = read_catalogue(path, ColumnSpec(encoding=["utf-8", "catalogue=latin-1"]))
    assert catalogue.titles.tolist() == ["Les Misérables (1995)", "Heat (1995)"]
    assert get_category_sets(path, encoding="cp1252") == [{0, 1}, {0}]
    for encoding, message in [
        ("held_out=latin-1", "not UTF-8 text. Give its encoding with --encoding"),
        ("ascii", "not ascii text"),
        ("movies=latin-1", "TABLE=latin-1 with one of candidates"),
        ("hex", "Give a codec"),
    ]:
        with pytest.raises(rerank.InputError, match=message):
            read_catalogue(path, ColumnSpec(encoding=encoding))


def test_titles_only_ignores_every_other_column():
    table = {"id": [1], "name": ["Lamp"], "weight_kg": [2], "blocked": ["maybe"]}
    assert read_catalogue(table, ColumnSpec(), titles_only=True).get_titles(pd.Index([1])) == {
        0: "Lamp"
    }


def test_rules_for_absent_items_are_counted(candidates, segments):
    catalogue = {"item_id": range(9000, 9020), "blocked": [True, False] * 10}
    exclude = [(0, item) for item in range(9018, 9030)]
    result = rerank.diversify(candidates, segments, catalogue=catalogue, exclude=exclude)
    assert result.lists.equals(rerank.diversify(candidates, segments).lists)
    assert "are not candidates: 21." in " ".join(result.summary.notes)


@pytest.mark.parametrize("content", [b"", b"\xef\xbb\xbf\r\n", gzip.compress(b"")])
@pytest.mark.parametrize("rule", ["exclude", "previous"])
def test_blank_rule_file_is_rejected(tmp_path, candidates, segments, rule, content):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(rerank.InputError, match=r"no rows in .*, and no header"):
        rerank.diversify(candidates, segments, **{rule: tmp_path / "pairs.csv"})

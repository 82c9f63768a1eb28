"""The same candidates in each layout that recommenders write."""

import json
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rerank
from rerank.data.candidates import read_candidates
from rerank.data.column_spec import ColumnSpec
from rerank.data.ids import KnownIds
from rerank.data.pairs import read_pairs
from rerank.data.vocabulary import ItemVocabulary
from tests.io.test_files import write_content

RANDOM = np.random.default_rng(0)
# Users 100 to 123, with 11 or 12 candidates each, the best first.
SCORED = {
    user: [
        (int(item), round(9.01 - position / 2 - user / 1000, 3))
        for position, item in enumerate(
            RANDOM.choice(range(700, 760), 12 - user % 2, replace=False)
        )
    ]
    for user in range(100, 124)
}
ITEMS = {user: [item for item, _ in pairs] for user, pairs in SCORED.items()}
SCORES = {user: [score for _, score in pairs] for user, pairs in SCORED.items()}
LONG = pd.DataFrame(
    [(user, *pair, rank) for user in SCORED for rank, pair in enumerate(SCORED[user], 1)],
    columns=["user_id", "item_id", "score", "rank"],
)
PARALLEL = pd.DataFrame({"item_ids": ITEMS, "scores": SCORES}).rename_axis("user_id").reset_index()
WIDE = pd.concat(
    [
        pd.DataFrame(list(map(pd.Series, cells.values())), list(cells)).rename(
            columns=lambda index, s=stem: f"{s}{index + 1}"
        )
        for stem, cells in (("Item ", ITEMS), ("score_", SCORES))
    ],
    axis=1,
).rename_axis("user")
TOP = pd.DataFrame([items[:10] for items in ITEMS.values()], list(ITEMS))
Rating = namedtuple("Rating", ["product", "rating"])


def make_user_table(cell, name="recs"):
    return pd.DataFrame({"user_id": list(SCORED), name: list(map(cell, SCORED))})


def make_records(user):
    return [{"item_id": item, "score": score} for item, score in SCORED[user]]


def format_json_lines(row):
    return "\n".join(json.dumps(row(user)) for user in SCORED)


def make_personalize_record(user):
    output = {"recommendedItems": list(map(str, ITEMS[user])), "scores": SCORES[user]}
    request = {"userId": str(user), "itemList": sorted(output["recommendedItems"])}
    return {"input": request, "output": output, "error": None}


def join_lists(separator, cells=ITEMS, name="prediction"):
    return make_user_table(lambda user: separator.join(map(str, cells[user])), name)


def format_trec(table, separator=" "):
    return table.to_csv(sep=separator, header=False, index=False)


RUN = LONG.assign(q="Q0", tag="mine")[["user_id", "q", "item_id", "rank", "score", "tag"]]
MAPS = pa.array(list(SCORED.values()), pa.map_(pa.int64(), pa.float64()))
CANDIDATES = {
    "parallel lists": PARALLEL,
    "parallel arrays": PARALLEL.assign(item_ids=PARALLEL.item_ids.map(np.array)),
    "parallel, with a history": PARALLEL.assign(history=[[1, 2]] * len(PARALLEL)),
    "parallel, unnamed": PARALLEL.set_axis(range(3), axis=1),
    "parallel, Parquet": PARALLEL.to_parquet,
    "parallel, Polars text": pl.from_pandas(PARALLEL).cast(
        {"user_id": pl.String, "item_ids": pl.List(pl.String)}
    ),
    "parallel, JSON Lines": PARALLEL.to_json(orient="records", lines=True),
    "parallel, joined": join_lists("|", name="items")
    .merge(join_lists("|", SCORES, "scores"))
    .to_csv(),
    "parallel, printed": PARALLEL.to_csv(index=False),
    "records": make_user_table(make_records),
    "records, Parquet": make_user_table(make_records, "items").to_parquet,
    "records, Polars": pl.from_pandas(LONG.astype({"user_id": str}))
    .group_by("user_id")
    .agg(recommendations=pl.struct("item_id", "rank", "score")),
    "named tuples": make_user_table(lambda user: [Rating(*pair) for pair in SCORED[user]]),
    "pairs": make_user_table(SCORED.get),
    "pairs, JSON Lines": format_json_lines(lambda user: {"user": user, "recs": SCORED[user]}),
    "maps": pa.table({"user_id": list(SCORED), "scores": MAPS}),
    "objects, JSON Lines": format_json_lines(
        lambda user: {"uid": user, "scores": dict(SCORED[user])}
    ),
    "Personalize": format_json_lines(make_personalize_record),
    "Personalize, in memory": list(map(make_personalize_record, SCORED)),
    "dict of pairs": SCORED,
    "dict of dicts": {user: dict(pairs) for user, pairs in SCORED.items()},
    "dict of Series": {user: pd.Series(dict(pairs)) for user, pairs in SCORED.items()},
    "dict of records": {user: make_records(user) for user in SCORED},
    "dict of columns": {user: {"items": ITEMS[user], "scores": SCORES[user]} for user in SCORED},
    "JSON of pairs": json.dumps(SCORED),
    "JSON of objects": json.dumps({user: dict(pairs) for user, pairs in SCORED.items()}, indent=1),
    "a user a line": format_json_lines(lambda user: {user: dict(SCORED[user])}),
    "wide": WIDE,
    "wide, CSV": WIDE[sorted(WIDE)].to_csv(sep=";", float_format="%g"),
    "wide, under a title": "Picks for May\nModel:,ALS"
    + "," * 23
    + "\n"
    + WIDE.to_csv(float_format="%g"),
    "ids and scores": make_user_table(
        lambda user: [{"score": s, "id": i} for i, s in SCORED[user]]
    ),
    "wide, pivoted": LONG.pivot(index="user_id", columns="rank"),
    "TREC": format_trec(RUN),
    "TREC, tabs and 0": format_trec(RUN.assign(q=0).sample(frac=1, random_state=0), "\t"),
    "TREC, headed": RUN.set_axis(["qid", "Q0", "docno", "rank", "score", "tag"], axis=1).to_csv(),
}
LISTS = {
    "under Excel's note": "sep=,\n" + join_lists(" ").to_csv(index=False, header=False),
    "joined by semicolons": join_lists(";", name="picks").to_csv(index=False),
    "Kaggle": join_lists(" ").to_csv(index=False),
    "joined, unnamed": join_lists(" ").to_csv(index=False, header=False),
    "joined by commas": join_lists(",", name="item_id").to_csv(index=False, sep="\t"),
    "joined, in memory": join_lists("; ", name="recommendations"),
    "printed lists": make_user_table(lambda user: list(map(str, ITEMS[user]))).to_csv(index=False),
    "printed arrays": make_user_table(lambda user: np.array(ITEMS[user]).astype(str)).to_csv(
        index=False
    ),
    "dict": ITEMS,
    "Series": LONG.groupby("user_id").item_id.agg(list),
    "wide": WIDE.filter(like="Item"),
    "padded with -1": WIDE.filter(like="Item").fillna(-1).astype(int).to_csv(),
    "padded with -inf": pd.concat([LONG, LONG[:2].assign(item_id=1, score=-np.inf)]).to_csv(),
    "unnamed ranks": LONG.sample(frac=1, random_state=0).to_csv(header=False, index=False),
    "rank wins": LONG.assign(score=-LONG.score).sample(frac=1, random_state=0),
    "a rank that agrees": LONG.rename(columns={"rank": "als_rank"}).iloc[::-1],
}
MATRIX = LONG.pivot(index="user_id", columns="item_id", values="score")
REJECTED = {
    "unequal lists": (PARALLEL.assign(scores=PARALLEL.scores.str[:11]), "12 items and 11 scores"),
    "two lists": (PARALLEL.assign(recs=PARALLEL.item_ids), "could be 'item_ids', 'recs'"),
    "an item and a list": (
        make_user_table(ITEMS.get).assign(item_id=1),
        "could be 'item_id', 'recs'",
    ),
    "only scores": (SCORES, "a list of scores"),
    "score first": ({u: [pair[::-1] for pair in SCORED[u]] for u in SCORED}, "a list of scores"),
    "two arrays": ({user: (ITEMS[user], SCORES[user]) for user in SCORED}, "not pairs"),
    "printed pairs": (make_user_table(SCORED.get).to_csv(index=False), "holds a whole list"),
    "printed dicts": (
        make_user_table(lambda user: dict(SCORED[user])).to_csv(),
        "holds a whole list",
    ),
    "printed tuples": (
        make_user_table(lambda user: tuple(ITEMS[user])).to_csv(),
        "holds a whole list",
    ),
    "ids with scores": (
        make_user_table(lambda user: "7:0.5 9:0.25 4:0.1").to_csv(),
        "holds a whole list",
    ),
    "renamed repeats": (
        TOP.iloc[:, :2].set_axis(["item", "item.1"], axis=1).rename_axis("user"),
        "a rank",
    ),
    "rounds of judgements": (format_trec(RUN.assign(q=RUN["rank"] % 2).iloc[:, :4]), "a filler"),
    "only empty lists": ({1: [], 2: []}, "no rows"),
    "a cut array": (make_user_table(lambda _: np.arange(2000)).to_csv(), "holds a whole list"),
    "words": (
        make_user_table(lambda user: "Up Big Heat", "item").to_csv(),
        "one item or a whole list",
    ),
    "an item lost": (WIDE.assign(**{"Item 2": None}), "row 2 has no item id"),
    "a score short": (WIDE.drop(columns="score_12"), "Number them alike"),
    "matrix": (MATRIX.to_csv(), "matrix of scores"),
    "numbered matrix": (
        MATRIX.notna().astype(int).rename(columns=lambda i: f"item{i - 700}"),
        "matrix",
    ),
    "bare matrix": (MATRIX.fillna(0).to_csv(header=False, index=False), "scores, with no ids"),
    "top 10": (TOP.to_csv(header=False), "one column a rank"),
    "top 2": (TOP.iloc[:, :2].to_csv(header=False), "one column a rank"),
    "top 10, no user": (TOP.to_csv(header=False, index=False), "one column a rank"),
    "top 10, no user, in memory": (pd.concat([TOP, TOP]), "with no user ids"),
    "another rank": (LONG.iloc[:, :3].assign(sales_rank=LONG["rank"] % 5), "different orders"),
}


def make_source(content, directory):
    is_file = isinstance(content, str) or callable(content)
    return write_content(directory / "table", content) if is_file else content


@pytest.mark.parametrize("name", CANDIDATES)
def test_layouts_give_equal_candidates(tmp_path, name):
    table = read_candidates(make_source(CANDIDATES[name], tmp_path), ColumnSpec()).table
    users, items = (map(int, table.get_column(role).tolist()) for role in ("user", "item"))
    rows = sorted(zip(users, items, table.parse_numbers("score"), strict=True))
    assert rows == sorted(LONG.iloc[:, :3].itertuples(index=False))


@pytest.mark.parametrize("name", LISTS)
def test_layouts_give_equal_lists(tmp_path, name):
    pairs = read_pairs(make_source(LISTS[name], tmp_path), "the lists", ColumnSpec())
    vocabulary = ItemVocabulary()
    lists = vocabulary.add_lists(pairs, None)
    items = np.split(list(map(int, vocabulary.ids[lists.items])), lists.indptr[1:-1])
    assert dict(zip(map(int, pairs.groups.ids), map(list, items), strict=True)) == ITEMS


@pytest.mark.parametrize("name", REJECTED)
def test_ambiguous_layout_is_rejected(tmp_path, name):
    content, message = REJECTED[name]
    with pytest.raises(rerank.InputError, match=message):
        ItemVocabulary().add_lists(
            read_pairs(make_source(content, tmp_path), "the lists", ColumnSpec()), 10
        )


@pytest.mark.parametrize(
    "rows",
    [
        [f"{user},The Film {user % 7} (1999)" if user % 2 else f"{user},Top Hat" for user in ITEMS],
        [f"{user},{items[0]},{user % 5 + 1},978300760" for user, items in ITEMS.items()],
        [f"{user},0,3,978300760" for user in range(300)] + ["1,7,3,978300760"],
    ],
)
def test_single_item_per_user_is_not_split(tmp_path, rows):
    pairs = read_pairs(
        write_content(tmp_path / "t", "\n".join(rows)),
        "the held-out data",
        ColumnSpec(),
        known_ids=KnownIds(pd.Index(range(300)), pd.Index(["Top Hat", *range(800)])),
    )
    assert pairs.table.get_column("item").tolist() == [row.split(",")[1] for row in rows]


def test_nested_layout_keeps_pins_and_passthrough_columns():
    pins = PARALLEL.item_ids.map(lambda items: [item % 2 == 0 for item in items])
    nested = PARALLEL.set_axis(["who", "what", "sims"], axis=1).assign(pinned=pins, shop="x")
    for table in (nested, pa.table(nested)):
        long = read_candidates(table, ColumnSpec("who", 2, "sims")).table
        assert long.get_role_labels() == {"user": "who", "item": "what", "score": "sims"}
        assert long.frame.pinned.tolist() == (LONG.item_id % 2 == 0).tolist()
        assert long.frame.shop.tolist() == ["x"] * len(LONG)


def test_personalize_errors_give_a_warning(tmp_path):
    failed = json.dumps({"input": {"userId": "9"}, "output": None, "error": "no such user"})
    path = write_content(
        tmp_path / "t.out", f"{failed}\n{format_json_lines(make_personalize_record)}"
    )
    with pytest.warns(UserWarning, match="1 of the rows.*'no such user'"):
        assert len(read_candidates(path, ColumnSpec()).users) == len(SCORED)

"""Equivalent and invalid files in every supported format."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rerank
from rerank.data.column_spec import ColumnSpec
from rerank.data.segments import read_segments
from rerank.data.sources import read_table
from tests.cases import make_tables

SPECIAL_IDS = [
    "007",
    "7",
    "NA",
    "null",
    "1e5",
    "Zürich",
    "北海道",
    "two words",
    'say "hi"',
    "x,y;z|w",
]


def make_text_tables():
    candidates, segments = make_tables(users=12, items=16, depth=13, segments=3)
    items = SPECIAL_IDS + [f"film{number}" for number in range(6)]
    candidates = candidates.assign(
        user_id=candidates.user_id.map("{:03}".format),
        item_id=candidates.item_id.map(items.__getitem__),
        score=candidates.score.round(3),
    )
    return candidates, segments.map({0: "NA", 1: "EU", 2: "far east"}).rename("{:03}".format)


TABLE, SEGMENTS = make_text_tables()
TEXT = TABLE.to_csv(index=False)
ROWS = TEXT.partition("\n")[2]
PADDING = {"user_id": "001", "item_id": "NaN", "score": float("-inf")}
RANKS = TABLE.assign(
    rank=TABLE.sort_values("item_id")
    .groupby("user_id")
    .score.rank("first", ascending=False)
    .astype(int)
)


def make_zip(*names):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, TEXT)
    return packed.getvalue()


def corrupt_zip(field_offset, value):
    content = bytearray(make_zip("a.csv"))
    content[content.index(b"PK\x01\x02") + field_offset] = value
    return bytes(content)


def join_cells(separator):
    cells = TABLE.assign(item_id='"' + TABLE.item_id.str.replace('"', '""') + '"').astype(str)
    return "\n".join(separator.join(row) for row in [cells.columns, *cells.to_numpy()])


def make_nested_table():
    records = TABLE.rename(columns={"item_id": "movieId", "score": "rating"}).groupby("user_id")
    cells = [rows[["movieId", "rating"]].to_dict("records") for _, rows in records]
    return pd.DataFrame({"userId": list(records.groups), "recommendations": cells})


def write_parts(path, write, table=TABLE):
    path.mkdir()
    (path / "_SUCCESS").touch()
    (path / ".part-0.crc").write_bytes(b"crc")
    write(table[:5], path / "part-0")
    write(table[5:], path / "part-1")


def write_workbook(path):
    with pd.ExcelWriter(path, engine="openpyxl") as book:
        pd.DataFrame({"Exported on Monday": []}).to_excel(book, sheet_name="Notes", index=False)
        TABLE.to_excel(book, sheet_name="Data", index=False, startrow=2, startcol=1)
        book.sheets["Data"]["A1"] = "Picks for May"


EQUIVALENT = {
    "semicolons.csv": "\ufeffPicks for May;;\r\n;;\r\n"
    + TABLE.to_csv(sep=";", decimal=",", index=False)
    + ";;\r\n",
    "excel-hint.csv": "sep=;\n" + TABLE.to_csv(sep=";", index=False),
    "tabs.txt": TABLE.to_csv(sep="\t", index=False, header=False),
    "pipes.txt": TABLE.to_csv(sep="|", index=False),
    "colons.dat": join_cells("::").partition("\n")[2],
    "spaces.txt": join_cells("   "),
    "comma-space.csv": join_cells(", "),
    "stray-spaces.csv": TEXT.replace("\n003,", "\n003 ,", 1).replace(",null,", ", null ,", 1),
    "cr.csv": TEXT.replace("\n", "\r"),
    "blank-rows.csv": "\n\n" + TEXT.replace("\n001", "\n\n  \n,,\n001"),
    "title.csv": "Picks, as of May\n# made by hand\n" + TEXT,
    "title-no-header.csv": "Picks for May\n" + ROWS,
    "trailing-comma.csv": TEXT.replace("\n", ",\n"),
    "joined.csv": TEXT + TEXT,
    "quoted.csv": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "pandas-index.csv": TABLE.to_csv(),
    "row-numbers-no-header.csv": TABLE.to_csv(header=False),
    "r-row-names.txt": TABLE.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "spelling.CSV": " USER ID ,Movie-Id,Predicted Rating\n" + ROWS,
    "surprise.csv": TABLE.assign(r_ui=3)
    .set_axis(["uid", "iid", "est", "r_ui"], axis=1)
    .to_csv(index=False),
    "truth-too.csv": TABLE.assign(r=3)
    .set_axis(["user", "item", "prediction", "rating"], axis=1)
    .to_csv(index=False),
    "item-first.csv": TABLE[["score", "item_id", "user_id"]]
    .assign(genres="A|B")
    .to_csv(index=False),
    "recbole.inter": TABLE.to_csv(
        sep="\t", index=False, header=["user_id:token", "item_id:token", "score:float"]
    ),
    "with-time.dat": TABLE.assign(time=978300760).to_csv(sep="\t", index=False, header=False),
    "padding.csv": TEXT + "000,pad,-Inf\n001,-1,-3.4028235e+38\n",
    "packed.csv.gz": gzip.compress(TEXT.encode()),
    "packed.csv.bz2": bz2.compress(TEXT.encode()),
    "packed.csv.xz": lzma.compress(TEXT.encode()),
    "packed.csv.zst": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "packed.zip": make_zip("picks/a.csv", "__MACOSX/._a.csv"),
    "packed.parquet.gz": gzip.compress(TABLE.to_parquet()),
    "table.feather": TABLE.to_feather,
    **{
        f"{way}.json": TABLE.to_json(orient=way) for way in ("records", "columns", "index", "split")
    },
    "spark-padding.jsonl": "\n".join(
        map(json.dumps, [*TABLE.to_dict("records"), PADDING | {"score": "-Infinity"}])
    ),
    "rank-first.csv": RANKS[["user_id", "item_id", "rank", "score"]].to_csv(
        header=False, index=False
    ),
    "bom-quoted.csv": "\ufeff" + TABLE.to_csv(index=False, header=False, quoting=csv.QUOTE_ALL),
    "line-in-title.csv": TABLE.assign(title="two\nlines").to_csv(index=False),
    "records.jsonl": "\n".join(map(json.dumps, TABLE.to_dict("records"))),
    "nested.json": make_nested_table().to_json(orient="records", lines=True),
    "r-default-names.csv": "V1,V2,V3\n" + ROWS,
    "pandas-default-names.csv": "0,1,2\n" + ROWS,
    "spark-escapes.csv": TEXT.replace('""hi""', '\\"hi\\"'),
    "unquoted.tsv": TABLE.assign(title='"Great').to_csv(
        sep="\t", index=False, quoting=csv.QUOTE_NONE
    ),
    "padded.jsonl": "\n".join(map(json.dumps, [*TABLE.to_dict("records"), PADDING])),
    "book.xlsx": write_workbook,
    "plain.parquet": TABLE.to_parquet,
    "indexed.parquet": TABLE.set_index("user_id").to_parquet,
    "spark-als": lambda path: write_parts(path, pd.DataFrame.to_parquet, make_nested_table()),
    "spark-csv": lambda path: write_parts(path, lambda part, to: part.to_csv(to, index=False)),
}

RANKED = TABLE.assign(score=TABLE.groupby("user_id").cumcount() + 1)
WIDE = RANKED.pivot(index="user_id", columns="score", values="item_id")
REJECTED = {
    "empty": ("", "no rows"),
    "header only": ("user_id,item_id,score\n", "no rows"),
    "missing score": (TEXT + "003,new,\n", "user '003', item 'new' is empty"),
    "infinite score": (TEXT + "003,new,inf\n", "user '003', item 'new' is inf"),
    "text score": (TEXT + "003,new,good\n", "user '003', item 'new' is 'good'"),
    "thousands": ('user,item,score\n001,a,"1,234"\n001,b,12\n', "'1,234', which is not a plain"),
    "two scores": (TEXT + "003,new,1\n003,new,2\n", "item 'new' has two scores, 1.0 and 2.0"),
    "missing id": (TEXT + ",new,1\n", "has no user id"),
    "short row": (TEXT + "003,new\n", "'003,new' has 2 cells"),
    "short first row": ("003,new\n" + ROWS, "'003,new' has 2 cells"),
    "open quote": (TEXT + '003,"new,1\n004,old,2\n', "does not close"),
    "open quote in a title": (
        'user,item,score,title\n001,a,4,"Great\n002,b,3,Good\n',
        "does not close",
    ),
    "two kinds of score": (
        TABLE.set_axis(["user", "item", "rating"], axis=1).assign(imdb_score=1).to_csv(),
        "--score-col",
    ),
    "other users": (TEXT.replace("\n0", "\nu0"), "no segment.*'u000'.*'000'"),
    "two score columns": (TABLE.assign(est=1).to_csv(index=False), "'score', 'est'.*--score-col"),
    "unknown names": ("wer,was,wert\n" + ROWS, "'wer', 'was', 'wert'.*--user-col"),
    "ranks only": (RANKED.rename(columns={"score": "rank"}).to_csv(index=False), "minus the rank"),
    "ranks, no header": (RANKED.to_csv(index=False, header=False), "counts up as ranks do"),
    "two numbers, no header": (TABLE.assign(x=2).to_csv(index=False, header=False), "--score-col"),
    "wide": (WIDE.to_csv(header=False), "one column a rank"),
    "wide with header": (WIDE.add_prefix("rec").to_csv(), "No score column"),
    "lists in cells": (make_nested_table().to_csv(index=False), "holds a whole list"),
    "cut json": (TABLE.to_json(orient="records")[:-9], "Cannot read"),
    "cut json line": (TABLE.to_json(orient="records", lines=True)[:-9], "is not JSON"),
    "one key twice": ('{"001": {"a": 1, "b": 2, "a": 3}}', "the key 'a' twice"),
    "short header": ("user,item\n001,a,b,c\n002,b,c,d\n", "2 names, and the rows have 4"),
    "numbers or data": ("0,1\n1,5\n1,6\n2,5\n", "could be data or the numbers"),
    "numpy": (lambda path: np.savez(path.open("wb"), [1], [2]), "NumPy file.*diversify_arrays"),
    "pickle": (TABLE.to_pickle, "a pickle"),
    "two files in a zip": (make_zip("a.csv", "b.csv"), "contains 'a.csv', 'b.csv'"),
    "encrypted zip": (corrupt_zip(8, 1), "Cannot read.*encrypted"),
    "deflate64 zip": (corrupt_zip(10, 9), "Cannot read.*compression method"),
    "corrupted zstd zip": (corrupt_zip(10, 93), "Cannot read"),
    "cut zip": (make_zip("a.csv")[:200], "Cannot read"),
    "latin-1": (TEXT.encode("latin-1", "replace"), "not UTF-8"),
    "latin-1 id, far down": (
        b"user,item,score\n" + b"1,a,0.5\n" * 40_000 + b"1,\xe9,0.4\n",
        "not UTF-8",
    ),
    "utf-16": (TEXT.encode("utf-16"), "not UTF-8"),
    "cut gzip": (gzip.compress(TEXT.encode())[:200], "Cannot read"),
    "cut parquet": (TABLE.to_parquet()[:500], "Cannot read"),
}


def write_content(path: Path, content):
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def compute_lists(candidates=TABLE, segments=SEGMENTS, **options):
    return rerank.diversify(candidates, segments, **options).lists.iloc[:, :6].to_dict("list")


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_files_give_equal_lists(tmp_path, name):
    assert compute_lists(write_content(tmp_path / name, EQUIVALENT[name])) == compute_lists()


@pytest.mark.parametrize("name", REJECTED)
def test_invalid_or_ambiguous_file_is_rejected(tmp_path, name):
    content, message = REJECTED[name]
    with pytest.raises(rerank.InputError, match=message):
        compute_lists(write_content(tmp_path / "table", content))


def test_columns_are_selected_by_name_or_position(tmp_path):
    path = write_content(tmp_path / "table.csv", "wer,was,wert\n" + ROWS)
    assert compute_lists(path, user_col="Wer", item_col=2, score_col="3") == compute_lists()
    with pytest.raises(rerank.InputError, match="matches no single column"):
        compute_lists(path, user_col=0)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (SEGMENTS.to_csv(), {}),
        (SEGMENTS.to_csv(header=False).replace("\n", "\r\n"), {}),
        (SEGMENTS.rename_axis(None).rename(None).to_csv(), {}),
        ("Regions, May\n" + SEGMENTS.to_csv(), {}),
        ("Regions\n\n" + SEGMENTS.rename("Region").rename_axis("ID").to_csv(sep=";"), {}),
        (SEGMENTS.to_csv() + "003,\n900,\n" + SEGMENTS.to_csv(header=False), {}),
        (SEGMENTS.to_csv().replace("003,", "003 ,"), {}),
        (SEGMENTS.to_csv() + "003,\\N\n004,#N/A\n", {}),
        (SEGMENTS.to_csv(quoting=csv.QUOTE_ALL) + '"003",NA\n"004",NA\n"005",NA\n', {}),
        (
            lambda path: (
                pd.concat([SEGMENTS, pd.Series({"900": None})])
                .rename("segment")
                .rename_axis("user")
                .reset_index()
                .to_parquet(path, partition_cols=["segment"])
            ),
            {},
        ),
        (
            SEGMENTS.reset_index().assign(age=30).to_csv(sep="|", header=False, index=False),
            {"segment_col": 2},
        ),
    ],
)
def test_equivalent_segment_files_give_equal_lists(tmp_path, content, options):
    assert (
        compute_lists(segments=write_content(tmp_path / "segments", content), **options)
        == compute_lists()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SEGMENTS.to_csv() + "003,moon\n", "user '003' has two segments"),
        (SEGMENTS.to_csv() + "900,eu\n", "'EU', 'eu' look like one"),
        ("user,age,job\n001,30,cook\n", "--segment-col"),
        ("".join(f"{user},{user}\n" for user in range(50)), "the user ids themselves"),
        ("".join(f"{user},s{user}\n" for user in range(1001)), "limit is 1,000"),
    ],
)
def test_invalid_segments_are_rejected(tmp_path, content, message):
    with pytest.raises(rerank.InputError, match=message):
        compute_lists(segments=write_content(tmp_path / "segments", content))


def test_date_like_json_ids_stay_text(tmp_path):
    path = write_content(tmp_path / "t.jsonl", '{"user": "001", "item": "2024-05-01", "score": 1}')
    assert compute_lists(path)["item_id"] == ["2024-05-01"]


def test_missing_file_error_names_the_path():
    with pytest.raises(rerank.InputError, match=r"nowhere\.csv.*No such file"):
        compute_lists("nowhere.csv")


def test_json_column_order_is_preserved_with_dates(tmp_path):
    rows = TABLE[["item_id", "user_id", "score"]].assign(day="2024-05-01")
    path = write_content(tmp_path / "t.jsonl", rows.to_json(orient="records", lines=True))
    assert compute_lists(path, item_col=1) == compute_lists()


def test_json_line_may_be_longer_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setattr("rerank.io.json_text.BLOCK_BYTES", 100)
    rows = TABLE.assign(text="x" * 300).to_json(orient="records", lines=True)
    assert compute_lists(write_content(tmp_path / "t.jsonl", rows)) == compute_lists()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_block_size_does_not_affect_parsing(tmp_path, monkeypatch, quoting):
    monkeypatch.setattr("rerank.io.delimited.BLOCK_BYTES", 300)
    monkeypatch.setattr("rerank.io.delimited.SAMPLE_BYTES", 500)
    text = TABLE.to_csv(index=False, quoting=quoting)
    assert compute_lists(write_content(tmp_path / "t.csv", text)) == compute_lists()
    with pytest.raises(rerank.InputError, match="does not close"):
        compute_lists(write_content(tmp_path / "t.csv", text + '003,"new,1\n004,old,2\n'))


def test_fractional_ids_stay_text(tmp_path):
    path = write_content(tmp_path / "t.csv", "user,item,score\n001,1.10,2.5\n001,1.1,1.5\n")
    assert compute_lists(path)["item_id"] == ["1.10", "1.1"]


@pytest.mark.parametrize("row", [1, 8])
def test_data_row_of_aliases_is_not_the_header(tmp_path, row):
    users = [f"u{number}" for number in range(20)]
    users[row] = "customer"
    text = "user_id,tier\n" + "".join(
        f"{user},{('visitor', 'member')[index % 2]}\n" for index, user in enumerate(users)
    )
    segments = read_segments(write_content(tmp_path / "t.csv", text), ColumnSpec())
    assert set(segments.users) == set(users)


@pytest.mark.parametrize("header", ["wer,was", "col1,col2"])
def test_header_of_unknown_names_is_not_data(tmp_path, header):
    path = write_content(tmp_path / "t.csv", f"{header}\nu1,5\nu1,6\nu2,5\n")
    assert read_table(path, "the lists", ColumnSpec()).names == header.split(",")


def test_named_range_index_is_a_column(tmp_path):
    frame = pd.DataFrame({"id": [8, 9], "segment": ["a", "b"]}, pd.RangeIndex(1, 3, name="user_id"))
    for source in (write_content(tmp_path / "t.parquet", frame.to_parquet), pa.table(frame)):
        assert read_segments(source, ColumnSpec()).to_series().to_dict() == {1: "a", 2: "b"}


def test_gzip_expansion_is_limited(tmp_path):
    bomb = gzip.compress(b"1,a,1\n" * 2**18) * 4000
    with pytest.raises(rerank.InputError, match="more than 300 times its size"):
        compute_lists(write_content(tmp_path / "t.csv.gz", bomb))


@pytest.mark.parametrize(
    ("cell", "value", "message"),
    [("AB900000", "x", "column AB and row 900,000"), ("B2", 1234567890123456789, "has rounded")],
)
def test_sparse_or_rounded_workbook_is_rejected(tmp_path, cell, value, message):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as book:
        TABLE.to_excel(book, sheet_name="Data", index=False)
        book.sheets["Data"].write(cell, value)
    with pytest.raises(rerank.InputError, match=message):
        compute_lists(tmp_path / "t.xlsx")


def test_library_error_has_no_terminal_escape(tmp_path):
    (tmp_path / "t").mkdir()
    for part, value in enumerate([1, "a"]):
        pd.DataFrame({"x\x1b[2J": [value]}).to_parquet(tmp_path / f"t/part-{part}.parquet")
    with pytest.raises(rerank.InputError, match=r"x\\x1b\[2J"):
        compute_lists(tmp_path / "t")


def test_unknown_header_is_detected_above_text_ids(tmp_path):
    rows = "".join(f"{user},{item}\n" for user in ("ann", "bo", "cy") for item in ("hat", "mug"))
    assert read_table(
        write_content(tmp_path / "t", f"who,what\n{rows}"), "", ColumnSpec()
    ).has_header
    assert not read_table(
        write_content(tmp_path / "t", f"di,hat\n{rows}"), "", ColumnSpec()
    ).has_header


def test_zip_expansion_is_limited(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", b"1,a,1\n" * 2**22)
    with pytest.raises(rerank.InputError, match="more than 300 times its size"):
        compute_lists(tmp_path / "t.zip")


def test_stale_range_index_is_ignored():
    frame = pd.DataFrame({"segment": list("abc")}, pd.RangeIndex(1, 4, name="user_id"))
    with pytest.raises(rerank.InputError, match="No user column"):
        read_segments(pa.table(frame).slice(1), ColumnSpec())


def test_comma_is_decimal_in_semicolon_file(tmp_path):
    path = write_content(tmp_path / "t.csv", "user;item;score\n001;a;4,125\n001;b;3,250\n")
    assert compute_lists(path)["score"] == [4.125, 3.25]


def test_quoted_newline_may_span_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("rerank.io.delimited.BLOCK_BYTES", 300)
    text = TABLE.assign(title="a\nlong\ntitle\nin\nmany\nlines").to_csv(index=False)
    assert compute_lists(write_content(tmp_path / "t.csv", text)) == compute_lists()


@pytest.mark.parametrize("values", [[2**63 + 1, 1], [2**64 + 1, None], [[2**63 + 1], []]])
def test_json_integers_keep_all_digits(tmp_path, values):
    rows = [{"user_id": "001", "item_id": i, "score": -i, "x": v} for i, v in enumerate(values)]
    path = write_content(tmp_path / "t.jsonl", "\n".join(map(json.dumps, rows)))
    assert rerank.diversify(path, SEGMENTS).lists.x.tolist() == values


def test_spreadsheet_error_is_not_an_empty_cell(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"item_id": ["7"], "blocked": [1]}).to_excel(book, sheet_name="A", index=False)
        book.sheets["A"].write_formula("B2", "=1/0", None, "#DIV/0!")
    with pytest.raises(rerank.InputError, match="blocked of item '7' is '#DIV/0!'"):
        compute_lists(catalogue=tmp_path / "t.xlsx")


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl", "t.parquet"])
def test_encoding_applies_to_text_formats_only(tmp_path, name):
    text = TABLE.to_json(orient="records", lines=True, force_ascii=False)
    content = {
        "t.csv.gz": gzip.compress(TEXT.encode("utf-16")),
        "t.jsonl": text.encode("utf-16"),
        "t.parquet": TABLE.to_parquet,
    }
    path = write_content(tmp_path / name, content[name])
    assert compute_lists(path, encoding="utf-16") == compute_lists()

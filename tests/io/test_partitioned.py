import sys

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

import rerank

TABLE = pd.DataFrame({"user_id": [1, 1, 2, 2], "item_id": list("abab"), "score": [4.0, 3, 2, 1]})
SEGMENTS = {1: "north", 2: "south"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def get_item_ids(source):
    return rerank.diversify(source, SEGMENTS, loss=0).lists.item_id.tolist()


def test_delta_table_gives_only_its_current_rows(tmp_path):
    deltalake = pytest.importorskip("deltalake")
    deltalake.write_deltalake(tmp_path, TABLE.assign(day=1), partition_by="day")
    deltalake.write_deltalake(tmp_path, TABLE.assign(item_id=list("cdcd"), day=1), mode="overwrite")
    assert get_item_ids(tmp_path) == list("cdcd")
    with pytest.raises(rerank.InputError, match="part of a Delta table"):
        get_item_ids(tmp_path / "day=1")


@pytest.mark.parametrize(
    ("log", "message"),
    [("_delta_log/0.json", r"pip install .*delta"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_transactional_table_is_not_read_as_part_files(tmp_path, monkeypatch, log, message):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    TABLE.to_parquet(tmp_path / "part-0.parquet")
    with pytest.raises(rerank.InputError, match=message):
        get_item_ids(write_files(tmp_path, {log: "{}"}))


def test_uncommitted_and_unrelated_files_are_skipped(tmp_path):
    stray = TABLE.assign(item_id=list("xyxy")).to_csv(index=False)
    files = {"_temporary/0/part-00001.csv": stray, "notes.csv": stray, "part-00002.csv": ""}
    assert get_item_ids(
        write_files(tmp_path, files | {"part-00000.csv": TABLE.to_csv(index=False)})
    ) == list("abab")


@pytest.mark.parametrize(
    "rows",
    [
        "user_id,score\n1,{0}.5\n2,{0}\n",
        '{{"user_id": 1, "score": {0}.5}}\n{{"user_id": 2, "score": {0}}}',
        '{{"user_id": 1, "score": {0}.5}}\n{{"user_id": 2, "score": "{0}"}}',
    ],
)
def test_partition_values_are_columns_of_text(tmp_path, rows):
    write_files(
        tmp_path, {"item_id=007/part-0": rows.format(2), "item_id=a%2Fb/part-0": rows.format(1)}
    )
    assert get_item_ids(tmp_path) == ["007", "a/b"] * 2


def test_parquet_partition_values_keep_their_zeros(tmp_path):
    table = pa.table(TABLE.assign(item_id=["007", "010"] * 2))
    pyarrow.parquet.write_to_dataset(table, tmp_path, ["item_id"])
    assert get_item_ids(tmp_path) == ["007", "010"] * 2


def test_default_indices_are_unused_if_partition_holds_ids(tmp_path):
    write_files(tmp_path, {f"user_id={user}/part-0": "a,2.5,x\nb,1.5,y\n" for user in SEGMENTS})
    with pytest.raises(rerank.InputError, match="--item-col"):
        get_item_ids(tmp_path)


def test_part_types_are_promoted_without_rounding(tmp_path):
    TABLE[:2].astype({"score": "float32"}).to_parquet(tmp_path / "part-0.parquet")
    TABLE[2:].assign(score=[1e8 + 1, 1e8 + 2]).to_parquet(tmp_path / "part-1.parquet")
    assert get_item_ids(tmp_path) == list("abba")


@pytest.mark.parametrize(
    ("name", "cells", "ids"),
    [
        ("saved.csv", [r"a\b", r'"12\" pan"'], [r"a\b", '12" pan']),
        ("part-00000.csv", [r'"a\\b,c"', "d"], [r"a\b,c", "d"]),
        ("saved.csv", [r'"a\\b,c"', "d"], [r"a\\b,c", "d"]),
        ("part-00000.csv", [r'"a\b,c"', '"5"" pan"'], [r"a\b,c", '5" pan']),
    ],
)
def test_backslash_escapes_only_in_spark_quotes(tmp_path, name, cells, ids):
    write_files(tmp_path, {name: "user_id,item_id,score\n1,{},2\n1,{},1\n".format(*cells)})
    assert get_item_ids(tmp_path / name) == ids


def test_each_part_may_begin_with_a_byte_order_mark(tmp_path):
    for part, rows in enumerate([TABLE[:2], TABLE[2:]]):
        rows.to_csv(tmp_path / f"part-{part}", index=False, header=False, encoding="utf-8-sig")
    assert rerank.diversify(tmp_path, SEGMENTS).lists.user_id.tolist() == list("1122")


@pytest.mark.parametrize("extension", ["csv", "ndjson", "ipc", "parquet"])
@pytest.mark.parametrize("include_key", [True, False])
def test_polars_partitioned_directory_is_read(tmp_path, extension, include_key):
    target = pl.PartitionBy(tmp_path, key="user_id", include_key=include_key, max_rows_per_file=1)
    getattr(pl.from_pandas(TABLE).lazy(), f"sink_{extension}")(target, mkdir=True)
    assert get_item_ids(tmp_path) == list("abab")

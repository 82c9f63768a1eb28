import subprocess
import sys
import uuid

import openpyxl
import pandas as pd
import pytest

from rerank import InputError
from rerank.atomic import open_atomic
from rerank.data.column_spec import ColumnSpec
from rerank.data.sources import read_table
from rerank.io.writing import write_table

TEXT = ["007", "NA", "=1+1", " y", "x", 'a,"b"', "two\nlines", "tab\there", "東京", "1e5"]
TITLES = [text.replace("=", "<r>") + "</r>" * (text[0] == "=") for text in TEXT[::-1]]


@pytest.mark.parametrize("suffix", [".csv", ".TSV", ".parquet", ".jsonl", ".xlsx"])
def test_ids_titles_and_scores_round_trip(tmp_path, suffix):
    frame = pd.DataFrame({"user_id": TEXT, "title": TITLES, "score": 1 / 3})
    write_table(frame, tmp_path / f"lists{suffix}")
    table = read_table(tmp_path / f"lists{suffix}", "the lists", ColumnSpec())
    table.require_column("score")
    assert (table.frame.user_id.tolist(), table.frame.title.tolist()) == (TEXT, TITLES)
    assert set(table.parse_numbers("score")) == {1 / 3}


def test_lists_and_mixed_values_can_be_written_as_text(tmp_path):
    write_table(
        pd.DataFrame({"id": [1, "a"], "tags": [["x"], []], "key": uuid.UUID(int=1)}),
        tmp_path / "t.csv",
    )
    assert pd.read_csv(tmp_path / "t.csv").to_dict("list") == {
        "id": ["1", "a"],
        "tags": ['["x"]', "[]"],
        "key": [str(uuid.UUID(int=1))] * 2,
    }


def test_interrupt_preserves_the_existing_file(tmp_path):
    def interrupt_write():
        with open_atomic(tmp_path / "lists.csv") as file:
            file.write(b"half")
            raise KeyboardInterrupt

    (tmp_path / "lists.csv").write_text("existing")
    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("name", ["lists.csv", "lists.parquet", "lists.jsonl", "lists.xlsx"])
def test_write_error_preserves_the_existing_file(tmp_path, name):
    script = f"""
import resource, pandas
from rerank.io.writing import write_table
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_table(pandas.DataFrame(dict(x=range(100_000))), {name!r})
"""
    (tmp_path / name).write_text("existing")
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=False
    )
    assert f"File too large: '{name}'".encode() in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["existing"]


def test_replaced_file_keeps_its_link_and_permissions(tmp_path):
    (tmp_path / "real.csv").touch(0o600)
    (tmp_path / "link.csv").symlink_to("real.csv")
    write_table(pd.DataFrame({"x": [1]}), tmp_path / "link.csv")
    assert (tmp_path / "real.csv").read_text() == '"x"\n1\n'
    assert (tmp_path / "real.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kind", [object, "category"])
def test_formulas_in_passthrough_text_are_escaped(tmp_path, kind):
    titles = ["=1+1", "+44 20", "-x", "@SUM(A1)", "-1.5", "+3", "a=b"]
    frame = pd.DataFrame({"item_id": "-7", "=name": titles, "score": -1.5}).astype({"=name": kind})
    write_table(frame, tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv", dtype=str).to_dict("list") == {
        "item_id": ["-7"] * 7,
        "'=name": ["'=1+1", "'+44 20", "'-x", "'@SUM(A1)", "-1.5", "+3", "a=b"],
        "score": ["-1.5"] * 7,
    }


@pytest.mark.parametrize("name", ["user_id", "item_id", "segment"])
@pytest.mark.parametrize("cell", ["=SUM(A1)", "-cmd|x", "@a!b"])
def test_id_that_could_call_a_function_is_rejected_for_csv(tmp_path, name, cell):
    with pytest.raises(InputError, match=r"could run as a formula.*\.xlsx"):
        write_table(pd.DataFrame({name: ["a", cell]}), tmp_path / "t.tsv")
    assert not list(tmp_path.iterdir())


def test_workbook_holds_ids_as_text_and_no_formula(tmp_path):
    row = {"user_id": 7, "item_id": "=SUM(A1)", "score": 0.5, "promoted": True, "isbn": 10**17 + 1}
    write_table(pd.DataFrame([row]), tmp_path / "t.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "t.xlsx").active[2]
    assert [cell.value for cell in cells] == ["7", "=SUM(A1)", 0.5, True, str(10**17 + 1)]
    assert [cell.data_type for cell in cells] == list("ssnbs")


def test_more_rows_than_a_sheet_holds_are_rejected(tmp_path):
    with pytest.raises(InputError, match="a sheet holds 1,048,575"):
        write_table(pd.DataFrame({"x": range(2**20)}), tmp_path / "t.xlsx")


@pytest.mark.parametrize("rows", [0, 50])
def test_batches_are_written_in_order_under_one_header(tmp_path, monkeypatch, rows):
    monkeypatch.setattr("rerank.io.writing.BATCH_ROWS", 3)
    write_table(pd.DataFrame({"x": range(rows)}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ['"x"', *map(str, range(rows))]


def test_quoted_spaces_are_preserved(tmp_path):
    write_table(pd.DataFrame({"user_id": [" x", "x"], "title": "a"}), tmp_path / "t.csv")
    assert read_table(tmp_path / "t.csv", "", ColumnSpec()).frame.user_id.tolist() == [" x", "x"]


@pytest.mark.parametrize("prefix", ["\t", "\r", "\n", " \t"])
def test_formula_after_whitespace_is_escaped(tmp_path, prefix):
    write_table(pd.DataFrame({"title": [f"{prefix}=1+1", f"{prefix}x"]}), tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "t.csv").title.tolist() == [f"'{prefix}=1+1", f"{prefix}x"]
    with pytest.raises(InputError, match="could run as a formula"):
        write_table(pd.DataFrame({"item_id": [f"{prefix}=SUM(A1)"]}), tmp_path / "t.csv")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl", ".xlsx"])
def test_pandas_extension_types_are_written(tmp_path, suffix):
    columns = {"band": pd.cut([1], [0, 2]), "flag": pd.arrays.SparseArray([1])}
    write_table(pd.DataFrame({"user_id": [1], **columns, "item_id": 2}), tmp_path / f"t{suffix}")
    table = read_table(tmp_path / f"t{suffix}", "the lists", ColumnSpec())
    assert [table.sample(1), table.sample(2)] == [["(0, 2]"], ["1"]]

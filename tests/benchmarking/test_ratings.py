import hashlib
import shutil
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest

import rerank
from rerank.benchmarking import datasets
from rerank.benchmarking.ratings import read_ratings, split_ratings
from rerank.data.column_spec import ColumnSpec

TABLE = datasets.generate_ratings(200, 80, 4000)
RATINGS = read_ratings(TABLE, ColumnSpec())


def get_pairs(table):
    return set(zip(table.user_id, table.item_id, strict=True))


@pytest.mark.parametrize("split", ["random", "temporal", "given"])
def test_split_partitions_the_pairs_regardless_of_row_order_and_duplicates(split):
    train, held_out = split_ratings(RATINGS, split, 2, seed=0)
    assert get_pairs(train.to_frame()) ^ get_pairs(held_out.to_frame()) == get_pairs(TABLE)
    assert len(held_out.user_indices) == pytest.approx(800, rel=0.3)
    assert set(train.items) == set(train.to_frame().item_id)
    shuffled = read_ratings(
        pd.concat([TABLE, TABLE[:500]]).sample(frac=1, random_state=0), ColumnSpec()
    )
    pd.testing.assert_frame_equal(
        split_ratings(shuffled, split, 2, seed=0)[1].to_frame(), held_out.to_frame()
    )
    if split == "temporal":
        assert train.time_ranks.max() < held_out.time_ranks.min()
    if split == "given":
        assert set(train.to_frame().user_id.value_counts()[held_out.users]) == {2}


def test_latest_of_duplicate_ratings_is_kept():
    table = {"user": [1, 1], "item": [1, 1], "rating": [5, 2], "date": ["2023-12-31", "2024-01-01"]}
    assert read_ratings(table, ColumnSpec()).values.tolist() == [2]


def test_fractional_timestamps_are_ordered_as_numbers():
    table = {"user": [1, 1, 1], "item": [1, 2, 3], "timestamp": [100.5, 9.5, 20.25]}
    assert read_ratings(table, ColumnSpec()).time_ranks.tolist() == [2, 0, 1]


def test_a_temporal_split_needs_unambiguous_times():
    ratings = read_ratings(TABLE.assign(timestamp="01/02/2024"), ColumnSpec())
    with pytest.raises(rerank.InputError, match="ISO dates"):
        split_ratings(ratings, "temporal", 1, seed=0)


@pytest.fixture
def movielens(tmp_path):
    """A synthetic data set in the layout of MovieLens 1M."""
    directory = tmp_path / "served/ml-1m"
    directory.mkdir(parents=True)
    (directory / "ratings.dat").write_text(
        "".join("::".join(row) + "\n" for row in TABLE.astype(int).astype(str).to_numpy())
    )
    (directory / "movies.dat").write_bytes("1::Café: Part 2 (1999)::Drama\n".encode("latin-1"))
    shutil.make_archive(str(directory), "zip", directory.parent, "ml-1m")
    return directory


@pytest.mark.parametrize("suffix", ["", ".zip"])
def test_movielens_loads_from_a_directory_or_a_zip(movielens, suffix):
    dataset = datasets.load_dataset(f"{movielens}{suffix}", ColumnSpec())
    assert (dataset.name, dataset.titles) == ("ml-1m", {"1": "Café: Part 2 (1999)"})
    assert np.array_equal(dataset.ratings.values, RATINGS.values)
    assert np.array_equal(dataset.ratings.time_ranks, RATINGS.time_ranks)


def test_titles_are_read_in_each_releases_encoding(movielens):
    directory = movielens.rename(movielens.with_name("films"))
    (directory / "users.dat").touch()  # as in 1M, under any name
    assert datasets.load_dataset(directory, ColumnSpec()).titles == {"1": "Café: Part 2 (1999)"}
    (directory / "users.dat").unlink()
    (directory / "movies.dat").write_text("1::Café 千::Drama\n", encoding="utf-8")
    assert datasets.load_dataset(directory, ColumnSpec()).titles == {"1": "Café 千"}


def test_zip_that_expands_past_the_limit_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "ml.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("ml/ratings.dat", b"1::1::1\n" * 2_200_000)
    with pytest.raises(rerank.InputError, match="expands to more than"):
        datasets.load_dataset(tmp_path / "ml.zip", ColumnSpec())


def test_a_download_must_match_its_checksum(movielens, tmp_path, monkeypatch):
    pytest.importorskip("pooch")
    server = HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=movielens.parent)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(datasets, "MOVIELENS_URL", f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    try:
        with pytest.raises(rerank.InputError, match="does not match"):
            datasets.load_dataset("ml-1m", ColumnSpec())
        checksum = hashlib.md5(movielens.with_suffix(".zip").read_bytes()).hexdigest()
        monkeypatch.setitem(datasets.MOVIELENS_MD5, "ml-1m", checksum)
        assert len(datasets.load_dataset("ml-1m", ColumnSpec()).ratings.user_indices) == len(TABLE)
    finally:
        server.shutdown()
        server.server_close()

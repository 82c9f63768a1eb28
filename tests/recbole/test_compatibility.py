"""The features that RecBole loads after `repair`, against values worked out from the files."""

import numpy as np
import pandas as pd
import pytest
import torch

import rerank
from rerank.recbole.compatibility import preserve_global_state
from tests.recbole.runs import SEQUENTIAL, train_run, write_files

FILES = {
    "inter": {
        "user_id:token": ["a", "a", "b", "c"],
        "item_id:token": ["x", "y", "z", "x"],
        "rating:float": [1, None, 3, 5],
    },
    # User c and item z have no row.
    "user": {"user_id:token": ["a", "b"], "job:token": ["cook", None], "age:float": [20, 40]},
    "item": {
        "item_id:token": ["x", "y", "w"],
        "tags:token_seq": ["red big", None, "big"],
        "sizes:float_seq": ["2 4", "6", None],
    },
}


def load_dataset(directory, files, model="FM", **options):
    rerank.recbole.repair()
    from recbole.config import Config
    from recbole.data import create_dataset

    write_files(directory, files)
    options |= {"data_path": str(directory), "load_col": None}
    options |= {"filter_inter_by_user_or_item": False}
    with preserve_global_state():
        dataset = create_dataset(Config(model, "shop", config_dict=options))
    dataset._change_feat_format()
    return dataset


@pytest.mark.filterwarnings("error::pandas.errors.ChainedAssignmentError", "error::UserWarning")
def test_missing_values_and_empty_sequences_are_filled(tmp_path):
    dataset = load_dataset(tmp_path, FILES)
    assert dataset.field2id_token["user_id"].tolist() == ["[PAD]", "a", "b", "c"]
    assert dataset.field2id_token["item_id"].tolist() == ["[PAD]", "x", "y", "z", "w"]
    assert dataset.field2id_token["tags"].tolist() == ["[PAD]", "red", "big"]
    assert dataset.inter_feat["rating"].tolist() == [1, 3, 3, 5]
    assert dataset.user_feat["job"].tolist() == [0, 1, 0, 0]
    assert dataset.user_feat["age"].tolist() == [30, 20, 40, 30]
    assert dataset.item_feat["tags"].tolist() == [[0, 0], [1, 2], [0, 0], [0, 0], [2, 0]]
    assert dataset.item_feat["sizes"].tolist() == [[0, 0], [2, 4], [6, 0], [0, 0], [0, 0]]


def test_sequence_features_are_normalized_and_discretized(tmp_path):
    options = {"normalize_field": ["sizes"], "numerical_features": ["sizes"]}
    sizes = load_dataset(tmp_path, FILES, **options).item_feat["sizes"]
    assert sizes[..., 0].tolist() == [[0, 0], [0, 0.5], [1, 0], [0, 0], [0, 0]]
    assert sizes[..., 1].tolist() == [[0, 0], [1, 1], [1, 0], [0, 0], [0, 0]]


def test_benchmark_sequences_get_their_lengths(tmp_path):
    def make_rows(*sequences):
        users = [f"u{index}" for index in range(len(sequences))]
        return {"user_id:token": users, "item_id_list:token_seq": sequences, "item_id:token": "1"}

    files = {"train.inter": make_rows("2 3 4", None), "test.inter": make_rows("2")}
    options = {"benchmark_filename": ["train", "test"], "alias_of_item_id": ["item_id_list"]}
    dataset = load_dataset(tmp_path, files, "GRU4Rec", **SEQUENTIAL, **options)
    assert dataset.inter_feat["item_length"].tolist() == [3, 0, 1]


def test_trainer_loads_its_best_checkpoint(tmp_path):
    run = train_run("BPR", tmp_path, epochs=2)
    expected = run.trainer.evaluate(run.loaders[2], load_best_model=False)
    torch.nn.init.normal_(run.model.item_embedding.weight)
    assert run.trainer.evaluate(run.loaders[2]) == expected


def test_pandas_and_torch_keep_their_behaviour(tmp_path):
    run = train_run("BPR", tmp_path, epochs=1)
    assert pd.Series(["ab", "c", ""]).agg(len) == 3
    frame = pd.DataFrame({"value": [np.nan]})
    with pytest.warns(pd.errors.ChainedAssignmentError):
        frame["value"].fillna(0, inplace=True)
    assert frame["value"].isna().all()
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(run.path)

"""RecBole's models on its bundled MovieLens 100K, against RecBole's own loaders and evaluator."""

import contextlib
import json
import os
import random
import shutil
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from rerank.recbole.compatibility import preserve_global_state
from tests.cases import rank_candidates, to_lists
from tests.recbole import runs
from tests.recbole.runs import to_pair_set, to_token_frame

METRICS = [
    "Recall",
    "MRR",
    "NDCG",
    "Hit",
    "Precision",
    "ItemCoverage",
    "GiniIndex",
    "AveragePopularity",
]
SMALL = {"n_layers": 1, "hidden_size": 16, "inner_size": 16, "MAX_ITEM_LIST_LENGTH": 25}
OPTIONS = {
    "BPR": {"epochs": 3},
    "EASE": {},
    "FM": {
        "eval_args": {"group_by": "user", "mode": "full"},
        "valid_metric": "MRR@10",
        "train_neg_sample_args": {"sample_num": 1},
    },
    "SASRec": {"train_neg_sample_args": None, **SMALL},
}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    rerank.recbole.repair()
    from recbole.config import Config
    from recbole.data import create_dataset, data_preparation
    from recbole.utils import get_model, get_trainer, init_seed

    @cache
    def fit_model(name):
        directory = tmp_path_factory.mktemp(name)
        with preserve_global_state(), contextlib.chdir(directory):
            options = {"epochs": 1, "metrics": METRICS, "eval_batch_size": 200_000, **OPTIONS[name]}
            config = Config(name, "ml-100k", config_dict=options)
            init_seed(config["seed"], True)
            dataset = create_dataset(config)
            loaders = data_preparation(config, dataset)
            model = get_model(name)(config, loaders[0]._dataset)
            trainer = get_trainer(config["MODEL_TYPE"], name)(config, model)
            trainer.fit(
                loaders[0], loaders[1] if name in ("BPR", "SASRec") else None, verbose=False
            )
        path = directory / trainer.saved_model_file
        return SimpleNamespace(
            model=model, dataset=dataset, loaders=loaders, trainer=trainer, path=path
        )

    return fit_model


@pytest.mark.parametrize("name", ["BPR", "EASE", "SASRec"])
def test_candidates_match_full_sort_scores(train, name):
    from recbole.utils.case_study import full_sort_scores

    run, users = train(name), ["196", "7", "405", "3"]
    live = rerank.wrap(run.model, run.dataset, split="test")
    pools, all_rows = rank_candidates(live.candidates()), to_token_frame(run.dataset)
    earlier = to_pair_set(*map(to_token_frame, run.loaders[:2]))
    assert len(pools) == 943
    assert to_pair_set(live.held_out()) == to_pair_set(to_token_frame(run.loaders[2]))
    assert not to_pair_set(live.candidates()) & earlier
    for user in users:
        number = run.dataset.token2id("user_id", [user])
        expected = pd.Series(
            full_sort_scores(number, run.model, run.loaders[2])[0],
            run.dataset.field2id_token["item_id"],
        )
        if name == "SASRec":  # RecBole masks no history for sequential models
            rows = run.dataset.inter_feat
            sequences = rows["item_id_list"][rows["user_id"] == number[0]]
            expected.iloc[sequences.unique().numpy()] = -np.inf
        assert list(pools[user].values()) == pytest.approx(
            expected.nlargest(60).tolist(), rel=1e-4, abs=1e-6
        )
        assert list(pools[user].values()) == pytest.approx(
            expected[list(pools[user])].tolist(), rel=1e-4, abs=1e-6
        )
    stored = rerank.wrap(run.path, split="test", users=users)
    assert to_lists(stored.candidates()) == {user: list(pools[user]) for user in users}
    assert not to_pair_set(
        rerank.wrap(run.model, run.dataset, users=users).candidates()
    ) & to_pair_set(all_rows)
    assert live.result.summary.total_after > live.result.summary.total_before


@pytest.mark.parametrize("split", ["valid", "test"])
@pytest.mark.parametrize("name", ["BPR", "EASE"])
def test_zero_loss_reproduces_trainer_metrics(train, name, split):
    run = train(name)
    expected = run.trainer.evaluate(
        run.loaders[1 if split == "valid" else 2], load_best_model=False
    )
    wrapped = rerank.wrap(run.model, run.loaders, split=split, loss=0)
    actual = rerank.recbole.evaluate(wrapped, metrics=METRICS)
    assert actual.pop("audiencediversity@10") == pytest.approx(
        wrapped.result.summary.total_after, abs=1e-3
    )
    assert actual == dict(expected)


def test_evaluate_matches_audit(train):
    wrapped = rerank.wrap(train("EASE").path, split="test")
    audit = rerank.audit(
        wrapped.recommend(),
        wrapped.segments,
        candidates=wrapped.candidates(),
        held_out=wrapped.held_out(),
    ).summary
    for reranked, expected in ((True, audit.lists), (False, audit.baseline)):
        metrics = rerank.recbole.evaluate(wrapped, topk=[5, 10], reranked=reranked)
        assert metrics["ndcg@10"] == pytest.approx(expected.accuracy.ndcg, abs=1e-4)
        assert metrics["audiencediversity@10"] == pytest.approx(expected.total, abs=1e-3)
    with pytest.raises(rerank.InputError, match="GAUC"):
        rerank.recbole.evaluate(wrapped, metrics=["GAUC"])


def test_sequential_model_reads_the_latest_sequence(train):
    from recbole.data.interaction import Interaction

    run = train("SASRec")
    last = run.loaders[2]._dataset.inter_feat
    for row in (int(last["item_length"].argmin()), int(last["item_length"].argmax())):
        items = [
            *last["item_id_list"][row, : last["item_length"][row]].tolist(),
            int(last["item_id"][row]),
        ][-25:]
        query = Interaction(
            {
                "item_id_list": torch.tensor([items + [0] * (25 - len(items))]),
                "item_length": torch.tensor([len(items)]),
            }
        )
        expected = run.model.eval().full_sort_predict(query)[0].detach().numpy()
        user = run.dataset.id2token("user_id", int(last["user_id"][row]))
        candidates = rerank.wrap(run.model, run.dataset, users=[user]).candidates()
        assert candidates.score.tolist() == pytest.approx(
            expected[run.dataset.token2id("item_id", candidates.item_id.tolist())], rel=1e-4
        )


def test_context_aware_model_receives_features(train):
    run = train("FM")
    candidates = rerank.wrap(run.path, users=["196"]).candidates()
    rows = run.dataset.inter_feat[:60]
    for field in ("user_id", "item_id"):
        rows[field] = torch.tensor(run.dataset.token2id(field, candidates[field].tolist()))
    assert candidates.score.tolist() == pytest.approx(
        run.model.eval().predict(run.dataset.join(rows)).tolist(), rel=1e-5
    )


def test_all_items_of_benchmark_sequences_are_masked(tmp_path):
    def make_rows(*sessions):
        return pd.DataFrame(
            sessions, columns=["user_id:token", "item_id_list:token_seq", "item_id:token"]
        )

    files = {
        "train.inter": make_rows(("a", "1 2 3", "4"), ("b", "8 9", "10")),
        "valid.inter": make_rows(("a", "5", "6")),
        "test.inter": make_rows(("a", "6", "7")),
    }
    options = {
        "benchmark_filename": ["train", "valid", "test"],
        "alias_of_item_id": ["item_id_list"],
    }
    run = runs.train_run(
        "GRU4Rec", tmp_path, files, epochs=0, load_col=None, **runs.SEQUENTIAL, **options
    )
    assert set(rerank.wrap(run.model, run.loaders).recommend("a").item_id) == {"8", "9", "10"}
    # The test sequence is not the one that the earlier rows lead to.
    wrapped = rerank.wrap(run.model, run.loaders, split="test", loss=0)
    expected = run.trainer.evaluate(run.loaders[2], load_best_model=False)
    assert rerank.recbole.evaluate(wrapped)["mrr@10"] == expected["mrr@10"] > 0


def test_wrap_preserves_global_state(train, tmp_path, monkeypatch):
    run = train("BPR")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["job.py", "--seed=1", "--cov=a", "--cov=b"])
    run.model.train()

    def get_global_state():
        random_states = (
            random.getstate(),
            np.random.get_state()[1].tolist(),  # noqa: NPY002
            torch.get_rng_state().tolist(),
        )
        return (
            list(sys.argv),
            dict(os.environ),
            Path.cwd(),
            list(Path().iterdir()),
            random_states,
            run.model.training,
        )

    rerank.segment_users(
        {"user_id": [1], "item_id": [1]}, 1
    )  # scikit-learn sets variables on import
    before = get_global_state()
    rerank.recbole.evaluate(rerank.wrap(run.path, split="valid"))
    rerank.wrap(run.model, run.dataset, split="test").recommend()
    assert get_global_state() == before


def test_invalid_arguments_raise_input_error(train, tmp_path):
    run = train("BPR")
    with pytest.raises(rerank.InputError, match="another type"):
        rerank.wrap(run.model, run.dataset).recommend(196)
    with pytest.raises(rerank.InputError, match="three loaders"):
        rerank.wrap(run.model, run.loaders[0].dataset, split="test")
    with pytest.raises(rerank.InputError, match="Nothing is held out"):
        rerank.recbole.evaluate(rerank.wrap(run.model, run.dataset))
    with pytest.raises(rerank.InputError, match="data is not in"):
        rerank.wrap(run.path, tmp_path)
    with pytest.raises(rerank.InputError, match="as a RecBole checkpoint"):
        rerank.wrap(__file__)


def test_run_command_accepts_a_checkpoint(train, tmp_path):
    run = train("EASE")
    moved = shutil.copytree(run.dataset.dataset_path, tmp_path / "moved")
    line = f"run --recbole {run.path} --recbole-data {moved} --split test --json"
    line += f" -o {tmp_path}/lists.csv"
    result = CliRunner().invoke(main, f"{line} --report {tmp_path}/r.html", catch_exceptions=False)
    expected = rerank.wrap(run.path, split="test").result
    assert json.loads(result.stdout)["total_after"] == expected.summary.total_after
    assert to_lists(pd.read_csv(tmp_path / "lists.csv", dtype=str)) == to_lists(expected.lists)


@pytest.mark.parametrize("name", ["BPR", "SASRec"])
def test_held_out_split_is_rejected_as_history(train, name):
    run = train(name)
    with pytest.raises(rerank.InputError, match="validation or test split"):
        rerank.wrap(run.model, run.loaders[2].dataset)
    assert len(rerank.wrap(run.model, run.loaders[0].dataset).recommend("196")) == 10


def test_summary_and_report_measure_the_split(train, tmp_path):
    wrapped = rerank.wrap(train("EASE").path, split="test")
    ndcg = rerank.recbole.evaluate(wrapped)["ndcg@10"]
    assert wrapped.result.summary.accuracy_after.ndcg == pytest.approx(ndcg, abs=1e-4)
    wrapped.report(tmp_path / "report.html")
    assert f"{ndcg:.4f}" in (tmp_path / "report.html").read_text()

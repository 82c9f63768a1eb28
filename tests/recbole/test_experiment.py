"""RecBole's own flow: the diversity metrics under its Trainer, and `run_experiment`."""

import sys
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import yaml

import rerank
from rerank.recbole.compatibility import preserve_global_state
from tests.recbole.runs import (
    COLUMNS,
    SEQUENTIAL,
    USERS,
    make_purchases,
    to_token_frame,
    train_run,
    write_files,
)

METRICS = ["NDCG", "Recall", "AudienceDiversity", "DiversityPerImpression"]
OPTIONS = {"metrics": METRICS, "valid_metric": "NDCG@10", "topk": [3, 10], "epochs": 3}
USER_TABLE = pd.DataFrame({"user_id": [f"u{user}" for user in range(USERS)]}).assign(
    age=np.arange(USERS) % 4, region=np.arange(USERS) % 3
)
FILES = {"inter": make_purchases(), "user": USER_TABLE.add_suffix(":token")}
WITH_USERS = {"load_col": COLUMNS | {"user": list(USER_TABLE)}}


def compute_hill_numbers(lists, segments, q):
    """Return the total and the per-impression diversity of `lists`, from the definition."""
    counts = pd.crosstab(lists.item_id.to_numpy(), lists.user_id.map(segments).to_numpy())
    sizes = counts.sum(axis=1)
    values = (counts.div(sizes, axis=0) ** q).sum(axis=1) ** (1 / (1 - q))
    return values.sum(), np.average(values, weights=sizes)


@pytest.mark.parametrize(("name", "options"), [("BPR", {}), ("GRU4Rec", SEQUENTIAL)])
def test_trainer_metrics_match_evaluate_on_learned_segments(name, options, tmp_path):
    run = train_run(name, tmp_path, **OPTIONS, **options)
    for index, split in ((1, "valid"), (2, "test")):
        expected = run.trainer.evaluate(run.loaders[index])
        wrapped = rerank.wrap(run.model, run.loaders, split=split)
        assert rerank.recbole.evaluate(wrapped, reranked=False) == dict(expected)


@pytest.mark.parametrize("source", ["file", "user field"])
def test_trainer_metrics_use_the_segments_and_order_of_the_block(source, tmp_path):
    USER_TABLE.to_csv(tmp_path / "users.csv", index=False)
    block = {"segment_col": "age", "q": 2} | ({"segments": "users.csv"} if source == "file" else {})
    # Users have fewer than 55 unseen items, so the longer lists are padded.
    options = OPTIONS | WITH_USERS | {"topk": [10, 55]}
    run = train_run("BPR", tmp_path, FILES, rerank=block, **options)
    metrics = run.trainer.evaluate(run.loaders[2])
    # Validating the checkpoint does not need the file.
    candidates = rerank.wrap(run.path, split="test").candidates()
    for k in (10, 55):
        lists = candidates[candidates["rank"] <= k]
        expected = compute_hill_numbers(lists, USER_TABLE.set_index("user_id").age, 2)
        actual = metrics[f"audiencediversity@{k}"], metrics[f"diversityperimpression@{k}"]
        assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "options"), [("BPR", {}), ("GRU4Rec", SEQUENTIAL)])
def test_sampled_evaluation_assigns_each_list_to_its_user(name, options, tmp_path, monkeypatch):
    run = train_run(
        name, tmp_path, eval_args={"mode": "uni20", "order": "TO"}, **OPTIONS, **options
    )
    collected, evaluate = [], run.trainer.evaluator.evaluate
    monkeypatch.setattr(
        run.trainer.evaluator, "evaluate", lambda data: collected.append(data) or evaluate(data)
    )
    assert run.trainer.evaluate(run.loaders[2])["diversityperimpression@10"] > 1
    users = run.dataset.id2token("user_id", collected[0]["rec.users"].numpy())
    assert users.tolist() == to_token_frame(run.loaders[2]).user_id.unique().tolist()


def test_diversity_can_be_the_validation_metric(tmp_path):
    run = train_run("BPR", tmp_path, **OPTIONS | {"valid_metric": "AudienceDiversity@10"})
    assert run.trainer.best_valid_score == run.trainer.best_valid_result["audiencediversity@10"]
    assert len(rerank.wrap(run.path, split="test").recommend("u1")) == 10


def test_metric_without_training_data_raises_input_error(tmp_path):
    run = train_run("BPR", tmp_path, **OPTIONS | {"epochs": 0})
    with pytest.raises(rerank.InputError, match=r"trainer\.fit"):
        run.trainer.evaluate(run.loaders[2], load_best_model=False)


@pytest.fixture
def run_experiment(tmp_path, monkeypatch):
    """Return a function that runs an experiment whose YAML file has the given options."""
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path, FILES)

    def run_with_options(config_dict=None, saved=True, **options):
        defaults = {"model": "BPR", "dataset": "shop", "data_path": ".", "show_progress": False}
        defaults |= {"learning_rate": 0.05, "embedding_size": 16, "state": "ERROR"}
        (tmp_path / "run.yaml").write_text(yaml.dump(defaults | OPTIONS | WITH_USERS | options))
        return rerank.recbole.run_experiment(None, None, ["run.yaml"], config_dict, saved)

    return run_with_options


def test_experiment_matches_manual_training_and_wrap(run_experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["job.py", "--epochs=1"])
    block = {"segment_col": ["age", "region"], "loss": 0.2, "exclude": [["u1", "i1"]]}
    result = run_experiment(rerank=block)
    run = train_run("BPR", tmp_path / "manual", FILES, rerank=block, **OPTIONS, **WITH_USERS)
    wrapped = rerank.wrap(run.model, run.loaders, USER_TABLE, split="test", **block)
    assert result["best_valid_result"] == run.trainer.best_valid_result
    assert result["test_result"] == run.trainer.evaluate(run.loaders[2])
    assert result["before"] == rerank.recbole.evaluate(wrapped, reranked=False)
    assert result["after"] == rerank.recbole.evaluate(wrapped)
    assert result["after"]["audiencediversity@10"] > result["before"]["audiencediversity@10"]
    pd.testing.assert_frame_equal(result["recommender"].recommend(), wrapped.recommend())


@pytest.mark.parametrize("options", [{}, {"model": "GRU4Rec", **SEQUENTIAL}], ids=["BPR", "GRU"])
def test_experiment_reproduces_run_recbole(options, run_experiment, monkeypatch):
    result = run_experiment(**options)
    monkeypatch.setitem(sys.modules, "ray", Mock())  # imported, but used only for tuning
    from recbole.quick_start import run_recbole

    with preserve_global_state():
        expected = run_recbole(config_file_list=["run.yaml"])
    assert {name: result[name] for name in expected} == expected
    assert result["before"] == expected["test_result"]


def test_experiment_defaults_follow_the_configuration(run_experiment):
    options = {"metrics": ["Recall", "GAUC"], "valid_metric": "Recall@5", "topk": [5, 20]}
    result = run_experiment(saved=False, **options)
    assert result["recommender"].settings == rerank.Settings(n=20)
    names = "recall", "diversityperimpression", "audiencediversity"
    assert list(result["after"]) == [f"{name}@{k}" for name in names for k in (5, 20)]
    assert result["before"]["recall@20"] == result["test_result"]["recall@20"]


def test_config_dict_replaces_the_block_and_may_name_a_settings_file(run_experiment):
    rerank.Settings(n=12, loss=0.3).save("settings.toml")
    result = run_experiment({"rerank": {"settings": "settings.toml", "keep": 1}}, rerank={"q": 2})
    assert result["recommender"].settings == rerank.Settings(n=12, loss=0.3, keep=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rerank": {"los": 0.1}}, "unknown key 'los'"),
        ({"rerank": 0.1}, "expected a mapping"),
        ({"rerank": {"loss": -1}}, "loss"),
        ({"rerank": {"n": 5}}, "n=5"),
        ({"rerank": {"segment_col": "job"}}, "'job'"),
        ({"rerank": {"segments": "missing.csv"}}, "missing.csv"),
        ({"rerank": {"settings": "missing.toml"}}, "missing.toml"),
        ({"rerank": {"catalogue": {"item_id": ["i1"], "max_audiance": [3]}}}, "max_audience"),
        ({"eval_args": {"mode": "uni20"}}, "random sample"),
        ({"model": "Nope"}, "no model 'Nope'"),
        ({"metrics": ["Nope"]}, "no metric named 'Nope'"),
    ],
)
def test_invalid_configuration_raises_before_training(options, message, run_experiment, tmp_path):
    with pytest.raises((rerank.InputError, FileNotFoundError), match=message):
        run_experiment(**options)
    assert not (tmp_path / "saved").exists()

"""A checkpoint gives the lists and the split of its training run, or is rejected."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import rerank
from tests.recbole.runs import (
    SEQUENTIAL,
    make_purchases,
    to_pair_set,
    to_token_frame,
    train_run,
    write_files,
)

BY_TIME = {"eval_args": {"order": "TO"}}
SAMPLED = {"eval_args": {"mode": "uni20"}}
LABELLED = {"threshold": {"rating": 4}, "eval_args": {"mode": "labeled"}}
SCENARIOS = {
    "shuffled": ("BPR", {}),
    "by time": ("BPR", BY_TIME),
    "repeatable": ("BPR", {"repeatable": True}),
    "sampled": ("BPR", SAMPLED),
    "labelled": ("FM", LABELLED),
    "sequential": ("GRU4Rec", SEQUENTIAL),
    "not validated": ("BPR", {"validate": False}),
    "matrices": ("EASE", {"validate": False}),
}


def train_scenario(scenario, directory, **options):
    name, defaults = SCENARIOS[scenario]
    return train_run(name, directory, **defaults | options)


def assert_matches_run(wrapped, run, split=None):
    live = rerank.wrap(run.model, run.loaders, split=split)
    pd.testing.assert_frame_equal(wrapped.candidates(), live.candidates())
    if split:
        assert to_pair_set(wrapped.held_out()) == to_pair_set(live.held_out())


def reorder_files(run, seconds_after):
    """Save the same rows in another order, which gives the ids other numbers."""
    write_files(run.shop.parent, {"inter": make_purchases().sample(frac=1, random_state=5)})
    os.utime(run.shop / "shop.inter", (run.path.stat().st_mtime + seconds_after,) * 2)


@pytest.mark.parametrize("scenario", sorted(SCENARIOS.keys() - {"sampled", "not validated"}))
def test_split_is_recovered_from_moved_files(scenario, tmp_path):
    run = train_scenario(scenario, tmp_path)
    moved = shutil.copytree(run.shop, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(run.shop)
    assert_matches_run(rerank.wrap(run.path, moved, split="test"), run, "test")


@pytest.mark.parametrize(
    "scenario", ["shuffled", "repeatable", "sampled", "labelled", "not validated", "matrices"]
)
def test_split_from_another_seed_requires_the_loaders(scenario, tmp_path):
    run = train_scenario(scenario, tmp_path, split_seed=7)
    with pytest.raises(rerank.InputError, match=r"(at random|another seed).*three loaders"):
        rerank.wrap(run.path, split="test")
    assert_matches_run(rerank.wrap(run.path, run.loaders, split="test"), run, "test")


@pytest.mark.parametrize("scenario", ["shuffled", "sampled", "not validated", "matrices"])
def test_another_seed_is_accepted_without_a_split(scenario, tmp_path):
    run = train_scenario(scenario, tmp_path, split_seed=7)
    assert_matches_run(rerank.wrap(run.path), run)


def test_perfect_validation_score_is_inconclusive(tmp_path):
    rows = make_purchases()
    rows["rating:float"] = np.where(rows["item_id:token"] < "i3", 5, 1)
    run = train_scenario("labelled", tmp_path, files={"inter": rows}, split_seed=7)
    with pytest.raises(rerank.InputError, match="score of 1"):
        rerank.wrap(run.path, split="test")


@pytest.mark.parametrize("scenario", ["shuffled", "matrices"])
def test_loaders_of_another_run_are_rejected(scenario, tmp_path):
    run, other = (train_scenario(scenario, tmp_path, split_seed=seed) for seed in (7, 8))
    with pytest.raises(rerank.InputError, match=r"validation MRR@10 was|other training rows"):
        rerank.wrap(run.path, other.loaders, split="test")
    with pytest.raises(rerank.InputError, match="is neither"):
        rerank.wrap(run.path, run.dataset)


@pytest.mark.parametrize("options", [{"validate": False}, {"eval_args": {"mode": "uni20"}}])
def test_temporal_split_needs_no_verification(options, tmp_path):
    options = options | {"eval_args": options.get("eval_args", {}) | {"order": "TO"}}
    run = train_run("BPR", tmp_path, split_seed=7, **options)
    assert_matches_run(rerank.wrap(run.path, split="test"), run, "test")


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_reordered_files_are_rejected(scenario, tmp_path):
    run = train_scenario(scenario, tmp_path)
    reorder_files(run, seconds_after=60)
    with pytest.raises(rerank.InputError, match=r"data has changed|are newer than"):
        rerank.wrap(run.path)


@pytest.mark.parametrize("scenario", sorted(SCENARIOS.keys() - {"not validated", "matrices"}))
def test_reordered_files_are_rejected_despite_older_dates(scenario, tmp_path):
    run = train_scenario(scenario, tmp_path)
    reorder_files(run, seconds_after=-60)
    with pytest.raises(rerank.InputError, match="data has changed"):
        rerank.wrap(run.path)


@pytest.mark.parametrize("name", ["BPR", "EASE", "Pop"])
def test_files_with_other_items_are_rejected(name, tmp_path):
    run = train_run(name, tmp_path, epochs=1)
    write_files(tmp_path, {"inter": make_purchases().query("`item_id:token` != 'i3'")})
    with pytest.raises(rerank.InputError, match="data has changed"):
        rerank.wrap(run.path)


@pytest.mark.parametrize("cache", ["save_dataset", "save_dataloaders"])
def test_cache_of_a_later_run_is_ignored(cache, tmp_path):
    run = train_scenario("shuffled", tmp_path, **{cache: True})
    original = shutil.copytree(run.shop, tmp_path / "original")
    for file in run.path.parent.glob("shop-*"):
        file.unlink()
    train_scenario(
        "shuffled", tmp_path, files={"inter": make_purchases()[::-1]}, epochs=0, **{cache: True}
    )
    saved = {file: file.stat().st_mtime_ns for file in run.path.parent.iterdir()}
    assert_matches_run(rerank.wrap(run.path, original, split="test"), run, "test")
    with pytest.raises(rerank.InputError, match="data has changed"):
        rerank.wrap(run.path)
    assert {file: file.stat().st_mtime_ns for file in run.path.parent.iterdir()} == saved


def test_cache_of_the_same_run_supplies_the_split(tmp_path):
    run = train_scenario("shuffled", tmp_path, split_seed=7, save_dataloaders=True)
    assert_matches_run(rerank.wrap(run.path, split="test"), run, "test")


@pytest.mark.parametrize("scenario", ["shuffled", "by time"])
def test_dataset_left_unsplit_by_a_cache_is_rejected(scenario, tmp_path):
    train_scenario(scenario, tmp_path, epochs=0, save_dataloaders=True)
    run = train_scenario(scenario, tmp_path, epochs=0)
    with pytest.raises(rerank.InputError, match="three loaders"):
        rerank.wrap(run.model, run.dataset, split="test")


def test_stochastic_model_gives_repeatable_lists(tmp_path):
    run = train_run("Random", tmp_path, epochs=1, **BY_TIME)
    first = rerank.wrap(run.path, split="test").recommend()
    torch.rand(1)
    pd.testing.assert_frame_equal(rerank.wrap(run.path, split="test").recommend(), first)
    assert not to_pair_set(first) & to_pair_set(to_token_frame(run.loaders[0]))


def test_custom_model_class_is_restored(tmp_path, monkeypatch):
    from recbole.model.general_recommender import BPR

    custom_class = type("Custom", (BPR,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Custom", custom_class)
    run = train_run(custom_class, tmp_path)
    assert_matches_run(rerank.wrap(run.path, split="test"), run, "test")
    monkeypatch.delitem(globals(), "Custom")
    with pytest.raises(rerank.InputError, match=r"Cannot read.*Custom"):
        rerank.wrap(run.path)


def test_saved_tensors_are_moved_to_the_device(tmp_path, monkeypatch):
    """Torch's "meta" device stands in for a GPU."""
    from rerank.recbole.checkpoint import load_checkpoint

    run = train_run("LightGCN", tmp_path, epochs=1)
    changed = torch.load(run.path, weights_only=False) | {"best_valid_score": float("-inf")}
    changed["config"]["device"] = torch.device("meta")
    torch.save(changed, run.path)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        model, _ = load_checkpoint(run.path, None, needs_split=False)
    assert model.restore_user_e.device == model.user_embedding.weight.device == torch.device("meta")
    assert len(rerank.wrap(run.path).recommend("u1")) == 10  # with no GPU, all is on the CPU

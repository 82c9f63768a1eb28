"""Each of RecBole's model classes, trained for one epoch, against RecBole's own Trainer.

Left out are KGAT, KGIN, MCCLK and NCL, which need libraries that RecBole does not install; KSR,
whose training fails on mixed float types; and Random.
"""

import contextlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import rerank
from tests.adapters.checks import assert_is_top
from tests.cases import rank_candidates
from tests.recbole.runs import ITEMS, USERS, make_purchases, to_pair_set, to_token_frame, train_run

GENERAL = """ADMMSLIM AsymKNN BPR CDAE ConvNCF DGCF DiffRec DMF EASE ENMF FISM GCMC ItemKNN LDiffRec
LightGCN LINE MacridVAE MultiDAE MultiVAE NAIS NCEPLRec NeuMF NGCF NNCF Pop RaCT RecVAE
SGL SimpleX SLIMElastic SpectralCF"""
CONTEXT = """AFM AutoInt DCN DCNV2 DeepFM DSSM EulerNet FFM FiGNN FM FNN FwFM KD_DAGFM LR NFM PNN
WideDeep xDeepFM"""
KNOWLEDGE = "CFKG CKE KGCN KGNNLS KTUP MKR RippleNet"
SEQUENTIAL = """BERT4Rec Caser CORE DIEN DIN FDSA FEARec FOSSIL FPMC GCSAN GRU4Rec GRU4RecCPR
GRU4RecF GRU4RecKG HGN HRM LightSANs NARM NextItNet NPE RepeatNet S3Rec SASRec SASRecCPR SASRecF
SHAN SINE SRGNN STAMP TransRec"""
MODELS = " ".join([GENERAL, CONTEXT, KNOWLEDGE, SEQUENTIAL]).split()

PRELOADED = {
    "additional_feat_suffix": ["ent"],
    "preload_weight": {"ent_id": "ent_emb"},
    "alias_of_entity_id": ["ent_id"],
}
# ADMMSLIM adds this much noise to its scores, so a random split could not be verified.
NOISE = {"ADMMSLIM": 1e-5}
OPTIONS = {
    "ADMMSLIM": {"k": 5, "eval_args": {"mode": "full", "order": "TO"}},
    "ConvNCF": {"embedding_size": 64},
    "DGCF": {"train_batch_size": 64},
    "GRU4RecCPR": {"reranker_CAN_NUM": 20},
    "GRU4RecKG": PRELOADED,
    "KTUP": {"use_st_gumbel": False},  # or no two runs of the Trainer agree
    "SASRecCPR": {"reranker_CAN_NUM": 20},
}
# For each model that can start from another's checkpoint: that model, the settings of its run,
# those of the second run, and the setting for the path.
PRETRAINING = {"pretrain_epochs": 1, "save_step": 1, "epochs": 0}
TWO_STAGES = {
    "ConvNCF": (
        "BPR",
        {"embedding_size": 64},
        {"train_method": "after_pretrain"},
        "pre_model_path",
    ),
    "KD_DAGFM": ("KD_DAGFM", {}, {"phase": "finetuning"}, "warm_up"),
    "NAIS": ("FISM", {}, {}, "pretrain_path"),
    "RaCT": ("RaCT", PRETRAINING, {"train_stage": "finetune", "metrics_k": 10}, "pre_model_path"),
    "S3Rec": ("S3Rec", PRETRAINING, {"train_stage": "finetune"}, "pre_model_path"),
}


def make_atomic_files():
    items, random = np.arange(ITEMS), np.random.default_rng(0)
    ids, entities = [f"i{item}" for item in items], [f"e{item}" for item in items]
    categories = [f"kind{item % 5}" for item in items]
    vectors = [" ".join(map(str, row)) for row in random.random((ITEMS, 16))]
    return {
        "inter": make_purchases(),
        "user": {
            "user_id:token": [f"u{u}" for u in range(USERS)],
            "age:token": np.arange(USERS) % 4,
        },
        "item": {"item_id:token": ids, "class:token_seq": [f"c{i % 3} d{i % 7}" for i in items]},
        "link": {"item_id:token": ids, "entity_id:token": entities},
        "kg": {
            "head_id:token": entities + categories,
            "relation_id:token": ["is"] * ITEMS + ["has"] * ITEMS,
            "tail_id:token": categories + entities,
        },
        "ent": {"ent_id:token": entities, "ent_emb:float_seq": vectors},
    }


def get_options(name):
    rerank.recbole.repair()
    from recbole.utils import get_model

    columns = {"inter": ["user_id", "item_id", "timestamp"]}
    columns |= dict.fromkeys(["user", "item", "kg", "link", "ent"], "*")
    options = {"load_col": columns, "epochs": 1, "learning_rate": 0.01}
    options |= {"metrics": ["NDCG", "Recall"], "valid_metric": "NDCG@10"}
    options["eval_args"] = {"mode": "full"}
    if name in SEQUENTIAL.split():
        options |= {"MAX_ITEM_LIST_LENGTH": 6, "hidden_size": 16, "inner_size": 16}
        options["eval_args"] |= {"order": "TO", "split": {"LS": "valid_and_test"}}
        if not hasattr(get_model(name), "input_type"):
            options["train_neg_sample_args"] = None
    elif name in CONTEXT.split():
        options["train_neg_sample_args"] = {"sample_num": 1}
    return options | OPTIONS.get(name, {})


def train_all_stages(name, directory):
    """Train the model `name`, and delete any pretrained checkpoint that it started from."""
    if name not in TWO_STAGES:
        return train_run(name, directory, make_atomic_files(), **get_options(name))
    first, first_options, options, setting = TWO_STAGES[name]
    start = train_run(first, directory, make_atomic_files(), **get_options(first) | first_options)
    if not first_options.get("epochs", 1):
        with contextlib.chdir(directory):
            start.trainer.pretrain(start.loaders[0], verbose=False)
    path = start.trainer.saved_model_file
    run = train_run(
        name, directory, make_atomic_files(), **get_options(name) | options | {setting: path}
    )
    Path(path).unlink()
    return run


def get_trainer_scores(run):
    """Return the scores that the Trainer ranks by, for each user of the test split."""
    data, rows = run.dataset, {}
    with torch.no_grad():
        for batch in run.loaders[2]:
            queries, scores, *_ = run.trainer._full_sort_batch_eval(batch)
            users = data.id2token("user_id", queries["user_id"].numpy())
            rows |= zip(users, scores.numpy(), strict=True)
    return pd.DataFrame(rows, data.field2id_token["item_id"])


def is_tied(scores, item, noise):
    """Whether the item's rank in the top 10 could depend on how equal scores are ordered."""
    equal = np.isclose(scores, scores[item], rtol=1e-6, atol=1e-9 + 2 * noise)
    return equal.sum() > 1 and (scores[~equal] > scores[item]).sum() < 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_zero_loss_reproduces_trainer_lists_and_metrics(name, tmp_path):
    run = train_all_stages(name, tmp_path)
    metrics = run.trainer.evaluate(run.loaders[2], load_best_model=False)
    scores, purchases = (
        get_trainer_scores(run),
        make_purchases().set_axis(["user", "item", "", "time"], axis=1),
    )
    if name in SEQUENTIAL.split():  # the Trainer masks nothing for these
        earlier = purchases[purchases.time < purchases.groupby("user").time.transform("max")]
        unseen = scores.mask(pd.crosstab(earlier.item, earlier.user).reindex_like(scores) > 0)
    else:
        unseen = scores
    held_out = to_token_frame(run.loaders[2]).itertuples(index=False)
    tied = sum(is_tied(scores[user], item, NOISE.get(name, 0)) for user, item in held_out)
    segments = {user: index % 3 for index, user in enumerate(scores)}
    for model, data in ((run.model, run.loaders), (run.path, None)):
        wrapped = rerank.wrap(model, data, segments, split="test", loss=0)
        lists = rank_candidates(wrapped.recommend())
        for user, expected in unseen.items():
            assert_is_top(lists[user], expected.dropna().sort_values(ascending=False).to_dict(), 10)
        actual = rerank.recbole.evaluate(wrapped, metrics=["NDCG", "Recall"])
        # Each user with a held-out item in a tie could move a metric by up to 1 / USERS.
        assert {m: actual[m] for m in metrics} == pytest.approx(metrics, abs=tied / USERS + 1e-9)
    all_candidates = rerank.wrap(run.path, run.loaders).candidates()
    assert len(all_candidates) == USERS * (ITEMS - 12)
    assert not to_pair_set(all_candidates) & set(zip(purchases.user, purchases.item, strict=True))

"""Trained models of each library, with the scores of the library's public interface."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from inspect import signature
from itertools import pairwise
from operator import attrgetter

import numpy as np
import pandas as pd
from scipy import sparse

import rerank
from rerank.benchmarking.datasets import generate_ratings

HEAVY_USER = "u900"  # has seen all items but four


@cache
def get_ratings():
    """Return ratings with shuffled text ids, so that an index cannot be mistaken for an id."""
    table = generate_ratings(user_count=150, item_count=90, rating_count=3000).sample(
        frac=1, random_state=0
    )
    items = table.item_id.unique()[4:]
    heavy = pd.DataFrame({"user_id": 900, "item_id": items, "rating": 4.0, "timestamp": 0})
    table = pd.concat([table, heavy], ignore_index=True)
    return table.assign(
        user_id=table.user_id.map("u{}".format), item_id=table.item_id.map("i{}".format)
    )


@dataclass
class TrainedModel:
    model: object
    data: object
    get_library_scores: Callable  # a user's id -> {item: score}, by the library's public interface
    options: dict = field(default_factory=dict)

    def wrap(self, **options):
        return rerank.wrap(self.model, self.data, **self.options, **options)


def make_matrix():
    (rows, users), (columns, items) = (
        pd.factorize(get_ratings()[name]) for name in ("user_id", "item_id")
    )
    # The last user has a row and no history.
    users = [*users, "cold"]
    data = sparse.csr_matrix((get_ratings().rating, (rows, columns)), (len(users), len(items)))
    return data, users, list(items)


def train_implicit(name, **options):
    import implicit
    from threadpoolctl import threadpool_limits

    data, users, items = make_matrix()
    with threadpool_limits(1, "blas"):
        model = attrgetter(name)(implicit)(**options)
        model.fit(data, show_progress=False)

    def get_library_scores(user):
        output, scores = model.recommend(users.index(user), data[users.index(user)], N=len(items))
        return {items[item]: score for item, score in zip(output, scores, strict=True)}

    return TrainedModel(model, data, get_library_scores, {"user_ids": users, "item_ids": items})


def train_surprise(name, **options):
    import surprise

    table = get_ratings()[["user_id", "item_id", "rating"]]
    data = surprise.Dataset.load_from_df(table, surprise.Reader()).build_full_trainset()
    model = getattr(surprise, name)(**options).fit(data)

    def get_library_scores(user):
        output = (model.predict(user, item, clip=False) for item in table.item_id.unique())
        return {p.iid: p.est for p in output if not p.details["was_impossible"]}

    return TrainedModel(model, data, get_library_scores)


@cache
def make_cornac_data(has_test_ids):
    """Return a training set with test-only ids in its maps, or else with side information."""
    from cornac import data
    from cornac.eval_methods import BaseMethod

    rows = list(get_ratings().itertuples(index=False, name=None))
    if has_test_ids:
        test_rows = [("cold", "new item", 3.0, 0), *rows[:3]]
        return BaseMethod.from_splits(rows, test_rows, exclude_unknowns=False).train_set
    users, items = (list(get_ratings()[name].unique()) for name in ("user_id", "item_id"))
    opinions = [
        (
            user,
            item,
            [
                (f"aspect{index % aspect_count}", f"word{index % 3}", rating - 2.5)
                for aspect_count in (5, 7)
            ],
        )
        for index, (user, item, rating, _) in enumerate(rows)
    ]
    texts = [f"a{index % 3} b{index % 5} c{index % 7}" for index in range(len(items))]
    images = np.random.default_rng(0).random((len(items), 8), np.float32)
    modalities = {
        "sentiment": data.SentimentModality(data=opinions),
        "item_text": data.TextModality(corpus=texts, ids=items),
        "item_image": data.ImageModality(features=images, ids=items),
        "user_graph": data.GraphModality(data=[(*pair, 1.0) for pair in pairwise(users)]),
        "item_graph": data.GraphModality(data=[(*pair, 1.0) for pair in pairwise(items)]),
    }
    return BaseMethod.from_splits(rows, rows[:3], fmt="UIRT", **modalities).train_set


def train_cornac(name, has_test_ids=False, **options):
    import cornac
    import torch

    data, model_class = make_cornac_data(has_test_ids), getattr(cornac.models, name)
    fast_options = {"max_iter": 2, "n_epochs": 1, "num_epochs": 1, "verbose": False, "seed": 0}
    fast_options = {
        key: value
        for key, value in fast_options.items()
        if key in signature(model_class).parameters
    }
    model = model_class(**fast_options | options).fit(data)
    torch.set_default_dtype(torch.float32)  # VMF leaves it at float64, which breaks other models

    def get_library_scores(user):
        ranked, scores = model.rank(data.uid_map[user])  # `recommend` gives only the order
        assert (np.diff(scores[ranked]) <= 0).all()
        return {data.item_ids[item]: scores[item] for item in ranked}

    return TrainedModel(model, data, get_library_scores)


def train_lenskit(name, **options):
    import lenskit
    from lenskit.data import from_interactions_df

    data = from_interactions_df(get_ratings().astype({"rating": np.float32}))
    module, _, class_name = name.rpartition(".")
    scorer = getattr(import_module(f"lenskit.{module}"), class_name)(**options)
    model = lenskit.topn_pipeline(scorer, n=5)
    model.train(data)

    def get_library_scores(user):
        output = lenskit.recommend(model, user, n=100)
        return dict(zip(output.ids(), output.scores(), strict=True))

    return TrainedModel(model, data, get_library_scores)


def train_rectools(name, wraps=None, **options):
    import implicit
    import rectools.models
    from rectools.dataset import Dataset

    table = get_ratings().rename(columns={"rating": "weight", "timestamp": "datetime"})
    data = Dataset.construct(table.assign(datetime=pd.to_datetime(table.datetime, unit="s")))
    if wraps:
        options = {"model": attrgetter(wraps)(implicit)(**options)}
    model = getattr(rectools.models, name)(**options).fit(data)

    def get_library_scores(user):
        output = model.recommend([user], data, k=100, filter_viewed=True)
        return dict(zip(output.item_id, output.score, strict=True))

    return TrainedModel(model, data, get_library_scores)


def train_recbole(name):
    rerank.recbole.repair()
    from recbole.data.interaction import Interaction
    from torch import tensor

    from rerank.recbole.training import train_model

    model, data = train_model(name, get_ratings()[["user_id", "item_id"]], seed=0)

    def get_library_scores(user):
        users = tensor([data.token2id("user_id", user)] * data.item_num)
        pairs = Interaction({"user_id": users, "item_id": tensor(range(data.item_num))})
        scores = model.eval().predict(pairs).tolist()
        return dict(zip(data.field2id_token["item_id"][1:], scores[1:], strict=True))

    return TrainedModel(model, data, get_library_scores)


def train_plain(variant):
    data, users, items = make_matrix()
    users, random = users[:-1], np.random.default_rng(0)
    user_factors = pd.DataFrame(random.normal(size=(len(users), 4)), users)
    item_factors = pd.DataFrame(random.normal(size=(len(items), 4)), items)

    def get_library_scores(user):
        return (item_factors @ user_factors.loc[user]).to_dict()

    if variant == "function":
        return TrainedModel(
            lambda ids: user_factors.loc[ids].to_numpy() @ item_factors.to_numpy().T,
            get_ratings(),
            get_library_scores,
            {"item_ids": items},
        )
    if variant == "frames":
        return TrainedModel((user_factors, item_factors), get_ratings(), get_library_scores)
    return TrainedModel(
        (user_factors.to_numpy(), item_factors.to_numpy()),
        data[:-1],
        get_library_scores,
        {"user_ids": users, "item_ids": items},
    )


def make_cases(train, *names, **options):
    """Return a training function per model, keyed by a test id that starts with the library."""
    library = train.__name__.removeprefix("train_")
    variant = "".join(f"-{key}={value}" for key, value in options.items())
    return {f"{library}-{name}{variant}": partial(train, name, **options) for name in names}


FACTORS = {"factors": 8, "random_state": 0}
# One model for each way in which an adapter gets its scores.
MODELS = {
    **make_cases(train_plain, "function", "frames", "arrays"),
    **make_cases(train_implicit, "als.AlternatingLeastSquares", **FACTORS),
    **make_cases(train_implicit, "nearest_neighbours.BM25Recommender", K=90),
    **make_cases(train_surprise, "SVD", "KNNBasic"),
    **make_cases(train_cornac, "BPR", "MF", "EASE", has_test_ids=True),
    **make_cases(train_cornac, "EFM", num_most_cared_aspects=3),
    **make_cases(train_lenskit, "als.ImplicitMFScorer", embedding_size=8),
    **make_cases(train_lenskit, "knn.ItemKNNScorer", min_nbrs=3),
    **make_cases(train_rectools, "EASEModel", "PopularModel"),
    **make_cases(train_recbole, "BPR", "NeuMF", "FM"),
}
# Every other class that trains in seconds, with the extras alone, and scores the same way twice.
# RecBole's are in tests/recbole.
OTHER_MODELS = {
    **make_cases(train_implicit, "bpr.BayesianPersonalizedRanking", **FACTORS),
    **make_cases(train_implicit, "lmf.LogisticMatrixFactorization", **FACTORS),
    **make_cases(train_implicit, "nearest_neighbours.CosineRecommender", K=90),
    **make_cases(train_implicit, "nearest_neighbours.TFIDFRecommender", K=90),
    **make_cases(train_implicit, "nearest_neighbours.ItemItemRecommender", K=90),
    **make_cases(train_surprise, "SVDpp", "NMF", "BaselineOnly", "SlopeOne", "CoClustering"),
    **make_cases(train_surprise, "KNNWithMeans", "KNNWithZScore", "KNNBaseline"),
    **make_cases(train_surprise, "SVD", biased=False),
    **make_cases(train_surprise, "NMF", biased=True),
    **make_cases(train_cornac, "AMR", "BaselineOnly", "BiVAECF", "COE", "Companion", "ComparERObj"),
    **make_cases(train_cornac, "ComparERSub", "CTR", "CVAECF", "GlobalAvg", "HFT", "HPF", "IBPR"),
    **make_cases(train_cornac, "ItemKNN", "LRPPM", "MCF", "MMMF", "MostPop", "MTER", "NMF"),
    **make_cases(train_cornac, "OnlineIBPR", "PMF", "RecVAE", "SBPR", "SKMeans", "SoRec", "SVD"),
    **make_cases(train_cornac, "TriRank", "UserKNN", "VAECF", "VBPR", "VMF", "WBPR"),
    **make_cases(train_cornac, "GMF", "MF", "MLP", "NeuMF", backend="pytorch"),
    **make_cases(train_cornac, "BPR", "MF", use_bias=False),
    **make_cases(train_lenskit, "basic.BiasScorer", "basic.PopScorer", "knn.UserKNNScorer"),
    **make_cases(train_lenskit, "knn.EASEScorer", "knn.SLIMScorer"),
    **make_cases(train_lenskit, "implicit.ALS", "implicit.BPR"),
    **make_cases(train_lenskit, "sklearn.svd.BiasedSVDScorer", "sklearn.nmf.NMFScorer"),
    **make_cases(train_lenskit, "als.BiasedMFScorer", "funksvd.FunkSVDScorer", epochs=1),
    **make_cases(
        train_lenskit, "flexmf.FlexMFExplicitScorer", "flexmf.FlexMFImplicitScorer", epochs=1
    ),
    **make_cases(train_rectools, "PureSVDModel"),
    **make_cases(train_rectools, "ImplicitALSWrapperModel", wraps="als.AlternatingLeastSquares"),
    **make_cases(
        train_rectools, "ImplicitBPRWrapperModel", wraps="bpr.BayesianPersonalizedRanking"
    ),
    **make_cases(
        train_rectools, "ImplicitItemKNNWrapperModel", wraps="nearest_neighbours.TFIDFRecommender"
    ),
}

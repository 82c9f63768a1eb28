"""The baselines of adapters.py: each library's fastest code for the top 60 of all users.

Each `train_` function returns a briefly trained model, its data, and one or more baselines.
Building the matrix of seen items is not part of a baseline, and only RecTools' returns a table.
"""

from functools import partial

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import rerank

BATCH_SIZE = 500


def select_top_60(scores, seen):
    scores[seen.nonzero()] = -np.inf
    best = np.argpartition(scores, -60)[:, -60:]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)


def make_batched_baseline(compute_scores, seen):
    """Return a baseline for a library that has no batch top-n call."""
    batches = np.array_split(np.arange(seen.shape[0]), 1 + seen.shape[0] // BATCH_SIZE)
    return lambda: [select_top_60(compute_scores(users), seen[users]) for users in batches]


def train_implicit(name, ratings):
    import implicit

    values = ratings.rating.astype(float if name == "cosine" else np.float32)
    data = sparse.csr_matrix((values, (ratings.user_id, ratings.item_id)))
    with threadpool_limits(1, "blas"):
        model = (
            implicit.nearest_neighbours.CosineRecommender(100)
            if name == "cosine"
            else implicit.als.AlternatingLeastSquares(64, iterations=1)
        )
        model.fit(data, show_progress=False)
    return model, data, partial(model.recommend, np.arange(data.shape[0]), data, N=60)


def train_surprise(name, ratings):
    import surprise

    table = surprise.Dataset.load_from_df(ratings.iloc[:, :3], surprise.Reader())
    data = table.build_full_trainset()
    model = surprise.SVD(64, n_epochs=1).fit(data)
    users, items, _ = np.array(list(data.all_ratings()), int).T
    seen = sparse.csr_matrix((np.ones(len(users)), (users, items)))

    def compute_scores(users):
        return model.pu[users] @ model.qi.T + model.bi + (data.global_mean + model.bu[users, None])

    return model, data, make_batched_baseline(compute_scores, seen)


def train_cornac(name, ratings):
    import cornac

    data = cornac.data.Dataset.from_uir(list(ratings.iloc[:, :3].itertuples(index=False)))
    options = {"verbose": False} if name == "EASE" else {"k": 64, "max_iter": 2}
    model = getattr(cornac.models, name)(**options).fit(data)
    scorers = [lambda users: np.vstack([model.score(user) for user in users.tolist()])]
    if name == "BPR":  # the others' vectors do not give their scores
        user_factors, item_factors = model.get_user_vectors(), model.get_item_vectors()
        scorers.append(lambda users: user_factors[users] @ item_factors.T)
    return (
        model,
        data,
        *(make_batched_baseline(compute_scores, data.csr_matrix) for compute_scores in scorers),
    )


def train_lenskit(name, ratings):
    import lenskit
    from lenskit.als import ImplicitMFScorer
    from lenskit.knn import ItemKNNScorer

    data = lenskit.data.from_interactions_df(ratings)
    model = lenskit.topn_pipeline(
        ImplicitMFScorer(embedding_size=64, epochs=1)
        if name == "ALS"
        else ItemKNNScorer(save_nbrs=100)
    )
    model.train(data)
    recommend = partial(lenskit.batch.recommend, model, data.users.ids().tolist(), n=60)
    return model, data, partial(recommend, n_jobs=1)


def train_rectools(name, ratings):
    from rectools.dataset import Dataset
    from rectools.models import EASEModel, PureSVDModel

    data = Dataset.construct(ratings.rename(columns={"rating": "weight", "timestamp": "datetime"}))
    model = (EASEModel() if name == "EASE" else PureSVDModel(64)).fit(data)
    return model, data, partial(model.recommend, data.user_id_map.external_ids, data, 60, True)


def train_recbole(name, ratings):
    rerank.recbole.repair()
    import torch
    from recbole.data.interaction import Interaction

    from rerank.recbole import training

    training.EPOCHS = 0 if name == "SASRec" or len(ratings) > 10**6 else 1  # these take too long
    columns = ["user_id", "item_id", *(["timestamp"] if name == "SASRec" else [])]
    model, data = training.train_model(name, ratings[columns], 0)
    seen, items = data.inter_matrix("csr"), torch.arange(data.item_num)
    rows = Interaction({"user_id": torch.arange(1, data.user_num)})
    if name == "SASRec":
        _, from_end = np.unique(data.inter_feat["user_id"].numpy()[::-1], return_index=True)
        rows = data.inter_feat[len(data) - 1 - from_end]

    def compute_scores(rows):
        if name != "NeuMF":
            return model.full_sort_predict(rows)
        pairs = {
            "user_id": rows["user_id"].repeat_interleave(len(items)),
            "item_id": items.repeat(len(rows)),
        }
        return model.predict(Interaction(pairs))

    @torch.no_grad()
    def recommend_batch(rows):
        scores = compute_scores(rows).reshape(len(rows), -1)
        scores[:, 0] = scores[seen[rows["user_id"].numpy()].nonzero()] = -torch.inf
        return data.id2token("item_id", scores.topk(60).indices.numpy())

    def recommend_all(batch_size):
        return [
            recommend_batch(rows[start : start + batch_size])
            for start in range(0, len(rows), batch_size)
        ]

    batch_sizes = {"NeuMF": (2, 8), "SASRec": (50, BATCH_SIZE)}.get(name, (BATCH_SIZE,))
    return model.eval(), data, *(partial(recommend_all, batch_size) for batch_size in batch_sizes)


# The maximum user count for each model: the slow ones would take hours.
LIBRARIES = {
    "implicit": (train_implicit, {"ALS": 1_000_000, "cosine": 1_000_000}),
    "Surprise": (train_surprise, {"SVD": 1_000_000}),
    "Cornac": (train_cornac, {"BPR": 1_000_000, "MF": 100_000, "EASE": 100_000}),
    "LensKit": (train_lenskit, {"ALS": 10_000, "ItemKNN": 10_000}),
    "RecTools": (train_rectools, {"PureSVD": 1_000_000, "EASE": 10_000}),
    "RecBole": (
        train_recbole,
        {"BPR": 1_000_000, "EASE": 100_000, "ItemKNN": 10_000, "LightGCN": 10_000}
        | {"NeuMF": 1000, "SASRec": 10_000},
    ),
}
MODELS = {
    f"{library} {name}": (library.lower(), partial(train, name), max_user_count)
    for library, (train, models) in LIBRARIES.items()
    for name, max_user_count in models.items()
}

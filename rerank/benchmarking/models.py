"""The base recommenders that benchmarks and the demo train."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from rerank.adapters.candidates import compute_top_candidates
from rerank.adapters.model import (
    AdaptedModel,
    ScoreRequest,
    Scores,
    append_biases,
    make_dot_product_scorer,
)
from rerank.benchmarking.ratings import Ratings
from rerank.data.ids import find_id_indices
from rerank.data.itemsets import ItemSets
from rerank.errors import InputError
from rerank.extras import import_optional
from rerank.jit import Array
from rerank.recbole.compatibility import repair

# (training ratings, seed) -> model
type Trainer = Callable[[Ratings, int], AdaptedModel]

NEIGHBOUR_COUNT = 100
FACTOR_COUNT = 50
# The serendipity notebook uses 40 both as the rank of its SVD and as its number of neighbours.
NOTEBOOK_K = 40


def train_centred_svd(train: Ratings, seed: int) -> AdaptedModel:
    """Predict ratings by a truncated SVD of each rating minus its user's mean."""
    means = train.compute_user_means(train.values)
    centred = train.to_matrix(_compute_deviations(train, means, "svd"))
    _, _, axes = randomized_svd(centred, min(NOTEBOOK_K, *centred.shape), random_state=seed)
    factors = append_biases(centred @ axes.T, axes.T, means, np.zeros(len(train.items)))
    return _wrap_scorer(train, make_dot_product_scorer(*factors))


def train_item_based_cf(train: Ratings, seed: int) -> AdaptedModel:
    """Predict ratings as the mean z-score of an item's rated neighbours, weighted by cosine."""
    means = train.compute_user_means(train.values)
    deviations = _compute_deviations(train, means, "ibcf")
    scales = np.sqrt(train.compute_user_means(deviations**2))
    z_scores = train.to_matrix(deviations / np.where(scales > 0, scales, 1)[train.user_indices])
    similarities, rated = _find_neighbours(z_scores.T, NOTEBOOK_K).T.tocsr(), train.to_matrix()

    def score_batch(batch: ScoreRequest) -> Scores:
        sums, weights = ((m[batch.users] @ similarities).toarray() for m in (z_scores, rated))
        z = np.divide(sums, weights, out=np.zeros(sums.shape), where=weights > 0)
        ratings = means[batch.users, None] + scales[batch.users, None] * z
        # One neighbour gives exactly its own rating, and rounding error must not break those ties.
        return np.where(weights > 0, ratings.round(8), -np.inf)

    return _wrap_scorer(train, score_batch)


def train_user_knn(train: Ratings, seed: int) -> AdaptedModel:
    """Score an item by the summed cosine similarity of the user's neighbours who have it."""
    seen = train.to_matrix()
    similarities = _find_neighbours(seen, NEIGHBOUR_COUNT)
    return _wrap_scorer(train, lambda batch: similarities[batch.users] @ seen)


def train_item_knn(train: Ratings, seed: int) -> AdaptedModel:
    """Score an item by its summed cosine similarity as a neighbour of the user's items."""
    seen = train.to_matrix()
    similarities = _find_neighbours(seen.T, NEIGHBOUR_COUNT)
    return _wrap_scorer(train, lambda batch: seen[batch.users] @ similarities)


def train_als(train: Ratings, seed: int) -> AdaptedModel:
    """Train Hu, Koren and Volinsky's alternating least squares for implicit feedback."""
    als = import_optional("implicit.cpu.als", "benchmark")
    with threadpool_limits(1, "blas"):  # implicit runs its own threads
        model = als.AlternatingLeastSquares(FACTOR_COUNT, regularization=0.1, random_state=seed)
        model.fit(sparse.csr_matrix(train.to_matrix()), show_progress=False)
    return _wrap_scorer(train, make_dot_product_scorer(model.user_factors, model.item_factors))


def train_recbole_model(name: str, train: Ratings, seed: int) -> AdaptedModel:
    """Train the RecBole model `name` with its default settings."""
    repair()
    from rerank.recbole.adapter import adapt_model
    from rerank.recbole.training import train_model

    columns = {"user_id": train.user_indices, "item_id": train.item_indices}
    if train.time_ranks is not None:
        columns["timestamp"] = train.time_ranks
    model = adapt_model(*train_model(name, pd.DataFrame(columns), seed))
    # RecBole's tokens are the indices in `train`, and its index 0 is padding.
    users, items = (np.argsort(ids[1:].astype(int)) + 1 for ids in (model.users, model.items))
    return _wrap_scorer(
        train, lambda batch: model.score(batch._replace(users=users[batch.users]))[:, items]
    )


MODELS: dict[str, Trainer] = {
    "svd": train_centred_svd,
    "ibcf": train_item_based_cf,
    "userknn": train_user_knn,
    "itemknn": train_item_knn,
    "mf": train_als,
}


def get_trainer(name: str) -> Trainer:
    """Return the function that trains the built-in model `name`, or raise `InputError`."""
    if name.startswith("recbole:"):
        return partial(train_recbole_model, name.removeprefix("recbole:"))
    if name not in MODELS:
        raise InputError(
            f"There is no model {name!r}. Give one of {', '.join(MODELS)} or recbole:NAME."
        )
    return MODELS[name]


def generate_candidates(model: AdaptedModel, depth: int, is_reciprocal: bool) -> pd.DataFrame:
    """Return each user's top `depth` unseen items, without their own id if `is_reciprocal`."""
    excluded = None
    if is_reciprocal:
        items = find_id_indices(model.users, model.items)
        excluded = ItemSets(np.arange(len(items) + 1), items).filter(items >= 0)
    return compute_top_candidates(model, depth, excluded=excluded).to_frame()


def _wrap_scorer(train: Ratings, score: Callable[[ScoreRequest], Scores]) -> AdaptedModel:
    seen = ItemSets.from_pairs(train.user_indices, train.item_indices, len(train.users))
    return AdaptedModel(train.users, train.items, seen, score)


def _compute_deviations(train: Ratings, means: Array, name: str) -> Array:
    deviations: Array = train.values - means[train.user_indices]
    if not deviations.any():
        raise InputError(
            f"The model {name!r} predicts ratings, and no user's ratings vary. For implicit "
            "feedback use itemknn, userknn or mf."
        )
    return deviations


def _find_neighbours(rows: sparse.sparray, k: int) -> sparse.csr_array:
    """Return a square matrix of each row's positive cosines with its `k` nearest other rows."""
    knn = import_optional("implicit.nearest_neighbours", "benchmark")
    columns = sparse.csr_matrix(normalize(rows.astype(float)).T)
    cosines = knn.all_pairs_knn(columns, k + 1, show_progress=False)
    mask = (cosines.row != cosines.col) & (cosines.data > 0)
    entries = cosines.data[mask], (cosines.row[mask], cosines.col[mask])
    return sparse.csr_array(entries, cosines.shape)

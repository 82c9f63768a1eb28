"""The base models against their formulas, in dense arithmetic."""

import numpy as np
import pytest

from rerank.adapters.model import ScoreRequest
from rerank.benchmarking import models
from rerank.benchmarking.datasets import generate_ratings
from rerank.benchmarking.ratings import read_ratings
from rerank.data.column_spec import ColumnSpec

TRAIN = read_ratings(generate_ratings(60, 35, 700), ColumnSpec())
RATED, VALUES = TRAIN.to_matrix().toarray(), TRAIN.to_matrix(TRAIN.values).toarray().astype(float)
MEANS = VALUES.sum(axis=1, keepdims=True) / RATED.sum(axis=1, keepdims=True)
CENTRED = (VALUES - MEANS) * RATED


def compute_scores(name):
    if name != "svd":
        pytest.importorskip("implicit")
    scores = models.MODELS[name](TRAIN, 0).score(ScoreRequest(np.arange(len(RATED)), 60, None))
    return scores.toarray() if hasattr(scores, "toarray") else scores


def compute_cosines(rows):
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return np.maximum(units @ units.T, 0) * (1 - np.eye(len(rows)))


def test_knn_scores_match_dense_formula():
    np.testing.assert_allclose(compute_scores("userknn"), compute_cosines(RATED) @ RATED, rtol=1e-5)
    np.testing.assert_allclose(
        compute_scores("itemknn"), RATED @ compute_cosines(RATED.T), rtol=1e-5
    )


def test_centred_svd_matches_exact_svd(monkeypatch):
    monkeypatch.setattr(models, "NOTEBOOK_K", 28)
    left, values, right = np.linalg.svd(CENTRED, full_matrices=False)
    np.testing.assert_allclose(
        compute_scores("svd"), MEANS + left[:, :28] * values[:28] @ right[:28], atol=1e-4
    )


def test_item_based_cf_matches_dense_formula():
    scales = np.sqrt((CENTRED**2).sum(axis=1, keepdims=True) / RATED.sum(axis=1, keepdims=True))
    z = CENTRED / np.where(scales > 0, scales, 1)
    with np.errstate(invalid="ignore"):
        expected = MEANS + scales * (z @ compute_cosines(z.T)) / (RATED @ compute_cosines(z.T))
    np.testing.assert_allclose(
        compute_scores("ibcf"), np.nan_to_num(expected, nan=-np.inf), rtol=1e-5
    )


def test_matrix_factorisation_fits_the_interactions():
    assert np.corrcoef(compute_scores("mf").ravel(), RATED.ravel())[0, 1] > 0.9


@pytest.mark.parametrize("is_reciprocal", [False, True])
def test_reciprocal_candidates_exclude_the_user(is_reciprocal):
    table = models.generate_candidates(models.train_centred_svd(TRAIN, 0), 60, is_reciprocal)
    assert (table.user_id == table.item_id).any() != is_reciprocal

"""Library-specific behaviour that the contract tests do not cover."""

import numpy as np
import pandas as pd
import pytest

import rerank
from tests.adapters.libraries.trained_models import get_ratings, make_matrix, train_cornac
from tests.cases import rank_candidates, to_lists


def make_rectools_dataset():
    """Each item is in one of three categories, and one item has no interactions."""
    from rectools.dataset import Dataset

    items = [*get_ratings().item_id.unique(), "unreleased"]
    features = pd.DataFrame({"id": items, "feature": "kind", "value": np.arange(len(items)) % 3})
    table = get_ratings().rename(columns={"rating": "weight", "timestamp": "datetime"})
    return Dataset.construct(table, item_features_df=features, cat_item_features=["kind"])


@pytest.mark.parametrize("mixing", ["rotate", "group"])
def test_rectools_order_is_kept_when_scores_are_unordered(mixing):
    from rectools.models import PopularInCategoryModel

    data = make_rectools_dataset()
    model = PopularInCategoryModel("kind", mixing_strategy=mixing).fit(data)
    expected = model.recommend(get_ratings().user_id.unique(), data, 60, True)
    actual = rerank.wrap(model, data, loss=0).recommend()
    assert to_lists(actual) == to_lists(expected[expected["rank"] <= 10])
    assert actual.score.tolist() == (-actual["rank"]).tolist()


def test_rectools_ascending_scores_are_negated():
    from rectools.models import PopularModel

    data = make_rectools_dataset()
    model = PopularModel(inverse=True).fit(data)
    expected = model.recommend(["u1"], data, 10, True)
    assert (
        rerank.wrap(model, data, loss=0).recommend("u1").score.tolist()
        == (-expected.score).tolist()
    )


def test_rectools_skips_items_that_the_model_cannot_score():
    from rectools.models import EASEModel

    data, available_items = make_rectools_dataset(), list(get_ratings().item_id.unique()[:20])
    model = EASEModel().fit(data)
    pd.testing.assert_frame_equal(
        rerank.wrap(model, data, items=[*available_items, "unreleased"]).candidates(),
        rerank.wrap(model, data, items=available_items).candidates(),
    )
    with pytest.raises(rerank.InputError, match="No user has a candidate"):
        rerank.wrap(model, data, items=["unreleased"]).recommend()


def test_lenskit_prediction_pipeline_is_supported():
    import lenskit
    from lenskit.basic import BiasScorer
    from lenskit.pipeline import predict_pipeline

    data = lenskit.data.from_interactions_df(get_ratings())
    predicting, ranking = predict_pipeline(BiasScorer()), lenskit.topn_pipeline(BiasScorer())
    predicting.train(data)
    ranking.train(data)
    expected = lenskit.recommend(ranking, "u1", n=60)
    actual = rank_candidates(rerank.wrap(predicting, data).candidates())["u1"]
    assert actual == pytest.approx(dict(zip(expected.ids(), expected.scores(), strict=True)))


def test_lenskit_masks_history_when_the_item_entity_is_first():
    import lenskit
    from lenskit.basic import PopScorer

    builder = lenskit.data.DatasetBuilder()
    builder.add_interactions(
        "rating", get_ratings(), entities=["item", "user"], missing="insert", default=True
    )
    datasets = builder.build(), lenskit.data.from_interactions_df(get_ratings())
    model = lenskit.topn_pipeline(PopScorer())
    model.train(datasets[1])
    actual, expected = (rerank.wrap(model, data).candidates() for data in datasets)
    pd.testing.assert_frame_equal(actual, expected)


def test_lenskit_rejects_other_data_than_the_training_data():
    import lenskit
    from lenskit.basic import PopScorer
    from lenskit.data import from_interactions_df

    model, subset = lenskit.topn_pipeline(PopScorer()), get_ratings().query("user_id != 'u1'")
    with pytest.raises(rerank.InputError, match="not trained"):
        rerank.wrap(model, from_interactions_df(subset))
    model.train(from_interactions_df(subset))
    for other in (get_ratings(), subset.assign(item_id=subset.item_id.str[1:].astype(int))):
        with pytest.raises(rerank.InputError, match="was trained on"):
            rerank.wrap(model, from_interactions_df(other))


def test_surprise_refit_after_wrap_does_not_change_lists():
    import surprise

    def build_trainset(table):
        rows = table[["user_id", "item_id", "rating"]]
        return surprise.Dataset.load_from_df(rows, surprise.Reader()).build_full_trainset()

    model = surprise.BaselineOnly(verbose=False).fit(build_trainset(get_ratings()))
    expected = rerank.wrap(model, model.trainset).recommend()
    wrapped = rerank.wrap(model, model.trainset)
    model.fit(build_trainset(get_ratings()[::-1]))
    pd.testing.assert_frame_equal(wrapped.recommend(), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_embeddings_are_accepted_as_factors(dtype):
    import torch

    data = make_matrix()[0]
    weights = [
        torch.nn.Embedding(rows, 4, dtype=getattr(torch, dtype)).weight for rows in data.shape
    ]
    arrays = [weight.detach().float().numpy() for weight in weights]
    pd.testing.assert_frame_equal(
        rerank.wrap(weights, data).candidates(), rerank.wrap(arrays, data).candidates()
    )


def test_implicit_float16_factors_are_multiplied_in_float32():
    from implicit.cpu.als import AlternatingLeastSquares

    data, model = make_matrix()[0], AlternatingLeastSquares(16, dtype=np.float16)
    random = np.random.default_rng(0)
    factors = [random.normal(size=(rows, 16)).astype(np.float16) for rows in data.shape]
    model.user_factors, model.item_factors = factors
    actual, exact = rerank.wrap(model, data).candidates(), factors[0].astype(float) @ factors[1].T
    assert actual.score.tolist() == pytest.approx(exact[actual.user_id, actual.item_id], abs=1e-5)


def test_cornac_rank_override_is_used():
    efm = train_cornac("EFM", num_most_cared_aspects=3)
    actual = efm.wrap(loss=0).recommend("u1").item_id.tolist()
    assert actual == efm.model.recommend("u1", 10, remove_seen=True, train_set=efm.data)


@pytest.mark.parametrize("name", ["SPop", "GPTop"])
def test_cornac_session_and_basket_models_are_rejected(name):
    import cornac

    rows = [(u, u, item, time) for u, item, _, time in get_ratings().itertuples(index=False)]
    constructors = {
        "SPop": cornac.data.SequentialDataset.from_usit,
        "GPTop": cornac.data.BasketDataset.from_ubit,
    }
    data = constructors[name](rows)
    with pytest.raises(rerank.InputError, match="not for a user"):
        rerank.wrap(getattr(cornac.models, name)().fit(data), data)

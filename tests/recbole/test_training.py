import pytest

import rerank
from rerank.benchmarking.datasets import generate_ratings


@pytest.mark.parametrize("name", ["EASE", "STAMP"])  # STAMP is sequential
def test_benchmark_trains_a_recbole_model(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rerank.recbole.repair()
    monkeypatch.setattr("rerank.recbole.training.EPOCHS", 4)
    ratings = generate_ratings(200, 300, 5000)
    results = rerank.benchmark(ratings, models=f"recbole:{name}", seeds=1, losses=[]).results
    random_recall = 5 / 300
    assert results.set_index("method").recall["top n"] > 3 * random_recall
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["Nope", "bpr", "", "a.b", "XGBoost"])
def test_unknown_model_name_raises_input_error(name):
    with pytest.raises(rerank.InputError, match="RecBole"):
        rerank.benchmark(generate_ratings(50, 80, 1000), models=f"recbole:{name}", seeds=1)

import pytest

from rerank.benchmarking.methods import BASELINES


@pytest.fixture
def few_baselines(monkeypatch):
    """Leave a new benchmark only two baselines, which is several times faster."""
    for name in BASELINES.keys() - {"reverse popularity", "mmr"}:
        monkeypatch.setitem(BASELINES, name, BASELINES[name]._replace(max_user_count=1))


@pytest.fixture(scope="module")
def short_frontiers():
    """Trace frontiers at few losses, in a module that does not test them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rerank.benchmarking.comparison.FRONTIER_LOSS_SHARES", [0.05, 0.3])
        yield

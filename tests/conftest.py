import pytest
from hypothesis import HealthCheck, settings

from tests.cases import make_tables

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# `make test-all` runs the browser tests and those whose ids contain one of these.
SLOW_TESTS = (
    "tests/benchmarking/",
    "tests/service/",
    "tests/cli/test_benchmark.py",
    "tests/cli/test_demo.py",
    "tests/solver/test_processes.py",
    "test_the_code_runs[benchmarks]",
    "test_the_code_runs[recipes]",
    "test_the_code_runs[tutorial]",
)


def pytest_collection_modifyitems(items):
    for item in items:
        uses_browser = "browser" in getattr(item, "fixturenames", ())
        if uses_browser or any(pattern in item.nodeid for pattern in SLOW_TESTS):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def candidates():
    return make_tables()[0]


@pytest.fixture
def segments():
    return make_tables()[1]

"""`rerank serve` over real HTTP, on a loopback port."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import rerank
from tests import oracle
from tests.cases import make_tables, rank_candidates
from tests.online.streams import Ledger

pytestmark = pytest.mark.skipif(os.name != "posix", reason="workers are killed by signal")
parser = pytest.importorskip("prometheus_client.parser")

CANDIDATES, SEGMENTS = make_tables()
POOLS = rank_candidates(CANDIDATES)
TIMEOUT_SECONDS = 120
# The item is in no top 10, and `min_audience` makes each worker use its whole share.
CAPPED_ITEM, MAX_AUDIENCE = 500, 9
CATALOGUE = {
    "item_id": [CAPPED_ITEM],
    "max_audience": [MAX_AUDIENCE],
    "min_audience": [MAX_AUDIENCE],
}


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@contextmanager
def run_service(directory, *options):
    """Serve `state.npz` on a free port, with `directory / "tmp"` as the temporary directory."""
    (directory / "tmp").mkdir(exist_ok=True)
    output = directory / "stderr.txt"
    command = [sys.executable, "-m", "rerank", "serve", directory / "state.npz", "--port", "0"]
    environment = os.environ | {"TMPDIR": str(directory / "tmp")}
    with (
        output.open("w") as stderr,
        subprocess.Popen([*command, *options], stderr=stderr, env=environment) as process,
    ):

        def find_port():
            assert process.poll() is None, output.read_text()
            return re.search(r"http://127\.0\.0\.1:(\d+)", output.read_text())

        try:
            yield SimpleNamespace(port=int(wait_until(find_port)[1]), directory=directory)
        finally:
            process.terminate()
            try:
                assert process.wait(30) == 0
            finally:
                process.kill()
    assert "Traceback" not in output.read_text()


def send_request(service, route, body=None):
    text = body if isinstance(body, str | None) else json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", service.port, timeout=60)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if text else "GET", route, text, headers)
        response = connection.getresponse()
        content = response.read().decode()
    return response.status, content if route == "/metrics" else json.loads(content)


def get_health(service):
    return send_request(service, "/health")[1]


def get_metrics(service):
    families = parser.text_string_to_metric_families(send_request(service, "/metrics")[1])
    return {sample.name: sample.value for family in families for sample in family.samples}


def get_pool(user):
    """Return the user's candidates, with CAPPED_ITEM just below the top 10."""
    items, scores = list(POOLS[user]), list(POOLS[user].values())
    return dict(zip([*items[:10], CAPPED_ITEM, *items[11:]], scores, strict=True))


def serve_users(service, users):
    for user in users:
        pool = get_pool(user)
        body = {"user_id": user, "item_ids": list(pool), "scores": list(pool.values())}
        assert send_request(service, "/rerank", body)[0] == 200


def write_state(directory, segments=SEGMENTS, **options):
    rerank.OnlineReranker(segments, **options).save(directory / "state.npz")


def reload_state(service, **options):
    reload_count = get_metrics(service)["rerank_reloads_total"]
    write_state(service.directory, **options)
    wait_until(lambda: get_metrics(service)["rerank_reloads_total"] > reload_count)


def check_log(path):
    """Assert the invariants after each line of the log, from the candidates' own scores."""
    ledger = Ledger(rerank.Settings())
    for visit in map(json.loads, path.read_text().splitlines()):
        pool, items = get_pool(int(visit["user_id"])), list(map(int, visit["item_ids"]))
        loss = oracle.check_list(pool, items, ledger.settings)
        assert visit["loss"] == pytest.approx(loss, abs=1e-7)
        assert list(map(int, visit["baseline_item_ids"])) == list(pool)[:10]
        ledger.add_visit(visit["segment"], items, list(pool)[:10], loss)
    return ledger


def test_invariants_hold_through_a_reload_a_damaged_file_a_kill_and_a_restart(tmp_path):
    log, options = tmp_path / "log.jsonl", {"catalogue": CATALOGUE, "session_timeout": 0}
    write_state(tmp_path, session_timeout=0)
    with run_service(tmp_path, "--workers", "2", "--log", log) as service:
        serve_users(service, range(100))
        (tmp_path / "tmp").rmdir()  # it is empty, and not needed
        reload_state(service, **options)
        earlier_count = check_log(log).served[CAPPED_ITEM]
        pids = [get_health(service)["pid"]]
        for index in range(2):  # while one worker is suspended, the other gets every request
            os.kill(pids[index], signal.SIGSTOP)
            try:
                pids.append(get_health(service)["pid"])
                serve_users(service, range(100))
            finally:
                os.kill(pids[index], signal.SIGCONT)
        assert check_log(log).served[CAPPED_ITEM] == earlier_count + MAX_AUDIENCE
        state_path = tmp_path / "state.npz"
        state_path.rename(tmp_path / "good.npz")
        state_path.write_bytes(b"damaged")
        wait_until(lambda: "damaged" in str(get_health(service)["error"]))
        for pid in set(pids):
            os.kill(pid, signal.SIGKILL)
        serve_users(service, range(100))
        health, metrics, ledger = get_health(service), get_metrics(service), check_log(log)
    assert health["pid"] not in pids
    assert "damaged" in health["error"]
    assert (metrics["rerank_worker_restarts_total"], metrics["rerank_state_error"]) == (2, 1)
    assert metrics["rerank_visits_total"] == len(ledger.lists)
    assert metrics["rerank_duration_seconds_count"] == len(ledger.lists)
    assert metrics["rerank_loss_total"] / len(ledger.lists) == pytest.approx(ledger.mean_loss)

    (tmp_path / "good.npz").replace(state_path)
    with run_service(tmp_path, "--log", log) as service:
        serve_users(service, range(100))
    ledger = check_log(log)
    assert ledger.served[CAPPED_ITEM] == earlier_count + MAX_AUDIENCE
    assert ledger.mean_loss > 0.03
    assert log.stat().st_mode & 0o777 == 0o600
    assert list((tmp_path / "tmp").iterdir()) == []
    summary = rerank.audit(log).summary
    assert summary.cost.mean_loss == pytest.approx(ledger.mean_loss)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    write_state(directory := tmp_path_factory.mktemp("service"))
    with run_service(directory, "--log", directory / "log.jsonl") as service:
        yield service


def test_health_agrees_with_the_audit_of_the_log(service):
    reload_state(service, loss=0.04)  # other settings start the counts from zero
    (log := service.directory / "log.jsonl").unlink()
    serve_users(service, [*range(150), *range(100)])  # the last 100 are refreshes
    reload_state(service, loss=0.04)  # this keeps the counts, and ends the sessions
    serve_users(service, range(100, 200))
    send_request(service, "/rerank", {"user_id": "new", "item_ids": ["a"], "scores": [1]})
    health, audit = get_health(service)["summary"], rerank.audit(log).summary
    assert (health["requests"], health["users"], len(log.read_text().splitlines())) == (
        251,
        200,
        251,
    )
    assert health["mean_loss"] == pytest.approx(audit.cost.mean_loss)
    assert health["per_impression"] == pytest.approx(audit.lists.per_impression)
    assert health["per_impression_discounted_after"] == pytest.approx(
        audit.lists.per_impression_discounted
    )
    assert health["total_before"] == pytest.approx(audit.baseline.total)


def test_a_crossed_segment_can_be_a_dict_or_a_list(service):
    users = pd.DataFrame({"user_id": [1], "gender": ["F"], "age": [25]})
    reload_state(service, segments=users, segment_col=["gender", "age"])
    for user, segment in enumerate([{"age": 25, "gender": "F"}, None, ["F", 25.0]]):
        body = {"user_id": user, "item_ids": ["x"], "scores": [1], "segment": segment}
        assert send_request(service, "/rerank", body)[1]["item_ids"] == ["x"]
    summary = get_health(service)["summary"]
    assert (summary["users"], summary["total_diversity"]) == (3, pytest.approx(1))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{", "JSON"),
        ({"scores": [np.nan]}, "nan"),
        ({"scores": [np.nan], "user_id": None}, "user_id"),
        ({"scores": ["1"]}, "scores"),
        ({"scores": [1, 2]}, "1 item_ids and 2 scores"),
        ({"item_ids": ["\ud800"]}, "item_ids"),
        ({"n": 11}, "n is 11"),
        ({"timestamp": 1.7e12}, "not milliseconds"),
        ({"history": [1]}, "needs a Segmenter"),
        ({"excluded": [1]}, "excluded"),
    ],
)
def test_an_invalid_request_gets_its_cause_and_changes_nothing(service, body, cause):
    valid = {"user_id": "unknown", "item_ids": [1], "scores": [1]}
    health, rejected_count = (
        get_health(service),
        get_metrics(service)["rerank_rejected_requests_total"],
    )
    status, response = send_request(
        service, "/rerank", body if isinstance(body, str) else valid | body
    )
    assert status == 422
    assert cause in response["detail"]
    assert get_health(service) == health
    assert get_metrics(service)["rerank_rejected_requests_total"] == rejected_count + 1

import json
from pathlib import Path

import pytest


def test_demo_uses_the_defaults_and_its_files_reproduce_its_metrics(command):
    top, random, reranked = json.loads(command("demo --save-data demo --json").stdout)[
        "methods"
    ].values()
    assert reranked["total_diversity"] > random["total_diversity"] > top["total_diversity"]
    assert reranked["per_impression"] > top["per_impression"]
    assert 0.045 < reranked["mean_loss"] <= 0.05 < random["mean_loss"]
    assert "Toy Story (1995)" in Path("rerank-demo.html").read_text(encoding="utf-8")
    output = command("run demo/candidates.csv --interactions demo/ratings.csv --json").stdout
    assert json.loads(output)["total_after"] == pytest.approx(reranked["total_diversity"], rel=1e-9)
    assert "exists already" in command("demo --save-data demo", status=2).stderr

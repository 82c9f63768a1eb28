"""The examples that need a library, each run as a script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*_*.py")))
def test_example_prints_diversity(name, tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)  # RecBole writes to the working directory
    process = subprocess.run(
        [sys.executable, f"examples/{name}.py"],
        cwd=tmp_path,
        env=os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    assert re.search("diversity ?per ?impression", process.stdout, re.IGNORECASE)

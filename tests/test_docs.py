"""Every Python and shell block in the manual runs, and every link resolves."""

import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import rerank
from rerank.cli.main import main
from tests.ab.test_compare import simulate_feedback
from tests.cases import make_held_out, make_tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def find_code_blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    candidates, segments = make_tables(users=600)
    candidates.to_csv("candidates.csv", index=False)
    segments.to_csv("segments.csv")
    make_held_out(candidates).to_csv("later.csv", index=False)
    ratings = make_held_out(candidates, seed=1)
    days = np.random.default_rng(0).integers(120, size=len(ratings))
    ratings.assign(timestamp=1_700_000_000 + 86_400 * days).to_csv("ratings.csv", index=False)
    rerank.diversify(candidates, segments).lists.to_csv("lists.csv", index=False)
    simulate_feedback(0).to_csv("feedback.csv", index=False)
    Path("users.txt").write_text(
        "".join(f"{user}|30|F|job{user % 4}|12345\n" for user in range(600))
    )


@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.stem)
def test_the_code_runs(page):
    if page.stem == "recipes":
        pytest.importorskip("implicit")
    names = {}
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            result = CliRunner().invoke(main, line.removeprefix("rerank "), catch_exceptions=False)
            assert result.exit_code == 0, result.output


def test_the_readme_shows_the_examples_real_output(capsys):
    exec(find_code_blocks(PAGES[0])[0][1], {})
    printed = capsys.readouterr().out
    assert "Amelie" in printed
    assert f"```text\n{printed}```" in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_resolve(page):
    for file, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]

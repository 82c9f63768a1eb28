import pytest
from click.testing import CliRunner

from rerank.cli.main import main
from tests.cases import make_held_out


@pytest.fixture
def command(tmp_path, monkeypatch, candidates, segments):
    """Run `rerank ...` in a directory of input files, and assert its exit status."""
    monkeypatch.chdir(tmp_path)
    candidates.to_csv("candidates.csv", index=False)
    segments.to_csv("segments.csv")
    make_held_out(candidates).to_csv("later.csv", index=False)
    make_held_out(candidates, seed=1).to_parquet("past.parquet")

    def run_command(line, status=0, stdin=None):
        result = CliRunner().invoke(main, line, input=stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run_command

"""Install the wheel, the sdist and the git checkout outside the project, and run each.

    python .ci/try_installs.py UV DIST_DIRECTORY

The wheel is installed with the lowest declared version of each dependency, and the sdist with pip.
The checkout gets the `recbole` extra, resolved without `[tool.uv]` as it is for any dependent.
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Without --python, uv would install into the environment that runs this script.
UV_INSTALL = "pip", "install", "--python", ".venv"
RUN_ARGUMENTS = "run table.csv --interactions table.csv -o lists.parquet --report report.html"


def run_command(directory: Path, *command: str | Path) -> None:
    """Run `command` in `directory`, and exit with its output if it fails."""
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"{' '.join(map(str, command))}\n{process.stdout}{process.stderr}")


def check_command_line(directory: Path) -> None:
    """Segment, re-rank and write a report with the `rerank` that is installed in `directory`."""
    rows = [f"{user},{(user + k * k) % 97},{-k}" for user in range(60) for k in range(30)]
    (directory / "table.csv").write_text("\n".join(["user_id,item_id,score", *rows]))
    run_command(directory, ".venv/bin/rerank", *RUN_ARGUMENTS.split())
    if "image/svg+xml;base64" not in (directory / "report.html").read_text(encoding="utf-8"):
        raise SystemExit(f"The report of {directory.name} has no chart.")


def check_wheel(directory: Path, uv: Path, dist_directory: Path) -> None:
    """Install the wheel with each dependency at its lower bound, which must have a wheel too."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lowest = [requirement.replace(">=", "==") for requirement in project["dependencies"]]
    wheel = next(dist_directory.glob("*.whl"))
    run_command(directory, uv, *UV_INSTALL, "--no-build", wheel, *lowest)
    check_command_line(directory)


def check_sdist(directory: Path, _uv: Path, dist_directory: Path) -> None:
    """Install the sdist with pip."""
    sdist = next(dist_directory.glob("*.tar.gz"))
    run_command(directory, ".venv/bin/pip", "install", "--no-compile", sdist)
    check_command_line(directory)


def check_git_url(directory: Path, uv: Path, _dist_directory: Path) -> None:
    """Install HEAD with the `recbole` extra, and run the RecBole example."""
    run_command(directory, uv, *UV_INSTALL, f"audience-rerank[recbole] @ git+{ROOT.as_uri()}")
    run_command(directory, ".venv/bin/python", ROOT / "examples/wrap_recbole.py")


def main() -> None:
    """Run each check in a new virtual environment."""
    uv, dist_directory = Path(shutil.which(sys.argv[1])).resolve(), Path(sys.argv[2]).resolve()

    def run_check(check) -> None:
        with tempfile.TemporaryDirectory(prefix=check.__name__) as name:
            run_command(Path(name), uv, "venv", "--seed", "--python", sys.executable)
            check(Path(name), uv, dist_directory)
        print(f"{check.__name__} passed")

    with ThreadPoolExecutor() as executor:
        list(executor.map(run_check, [check_git_url, check_sdist, check_wheel]))


if __name__ == "__main__":
    main()

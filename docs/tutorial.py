"""Run the tutorial in an empty directory, and update the output blocks in its page.

python docs/tutorial.py
"""

import re
import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

PAGE = Path(__file__).with_suffix(".md")
STEP = re.compile(r"^(```(sh|python)\n([^`]*)```\n)(\n```text\n[^`]*```\n)?", re.MULTILINE)


def run_step(directory, step):
    """Run a code block. Return it with its standard output, if an output block follows it."""
    block, language, code, old_output = step.groups()
    arguments = ["-c", code] if language == "python" else ["-m", *shlex.split(code)]
    output = subprocess.check_output([sys.executable, *arguments], cwd=directory, encoding="utf-8")
    return f"{block}\n```text\n{output}```\n" if old_output else block


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        page = STEP.sub(partial(run_step, directory), PAGE.read_text(encoding="utf-8"))
    PAGE.write_text(page, encoding="utf-8")

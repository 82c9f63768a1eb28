"""The entry point of the `rerank` command and of `python -m rerank`."""

import atexit
import gc

from rerank.cli.main import main


def run() -> None:
    """Run the command line, with the garbage collector tuned for a short-lived process."""
    # pandas and numba create about 150,000 long-lived objects. Scanning them for cycles during
    # import and again at exit would take a third of a small run.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    main(prog_name="rerank")


if __name__ == "__main__":
    run()

"""The thread pool on which kernels run. They release the GIL, so they run in parallel."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numba


def map_in_threads[Task, Output](
    function: Callable[[Task], Output], tasks: Iterable[Task]
) -> list[Output]:
    """Apply `function` to `tasks` on up to NUMBA_NUM_THREADS threads, which end with the call."""
    tasks = list(tasks)
    thread_count = min(len(tasks), vars(numba.config)["NUMBA_NUM_THREADS"])
    if thread_count <= 1:
        return [function(task) for task in tasks]
    with ThreadPoolExecutor(thread_count - (len(tasks) == thread_count)) as executor:
        if len(tasks) > thread_count:
            return list(executor.map(function, tasks))
        # Starting a thread takes as long as a small task, so the calling thread runs the first.
        outputs = executor.map(function, tasks[1:])
        return [function(tasks[0]), *outputs]

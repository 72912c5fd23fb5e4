"""Takes measurements in the background while something else runs."""

import threading
import time
from contextlib import contextmanager


@contextmanager
def polling(measure, seconds, *, rest_ratio=0):
    """Calls `measure` during the block. Between calls it waits `seconds`, or `rest_ratio` times the call if longer."""
    over = threading.Event()

    def poll():
        took = 0
        while not over.wait(max(seconds, rest_ratio * took)):
            started = time.perf_counter()
            measure()
            took = time.perf_counter() - started

    (thread := threading.Thread(target=poll)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()

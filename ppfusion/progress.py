"""The progress line of a long fit."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

# In seconds. A shorter fit prints nothing.
DELAY = 2.0
REFRESH_INTERVAL = 0.5

type ProgressCallback = Callable[[int], object]

_ACTIVE_CALLBACK: ContextVar[ProgressCallback | None] = ContextVar("progress", default=None)


def _is_interactive() -> bool:
    """Return whether this is the main thread of a process in a terminal or a notebook."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    is_main_thread = threading.current_thread() is threading.main_thread()
    return is_main_thread and (is_terminal or "ipykernel" in sys.modules)


@contextmanager
def show_progress(progress: bool | None) -> Iterator[ProgressCallback | None]:
    """Yield the callback that adds sweeps to the line on stderr, or None if there is no line.

    Args:
        progress: None shows the line in a terminal or a notebook. Nested fits share one line.
    """
    active_callback = _ACTIVE_CALLBACK.get()
    if active_callback or not (_is_interactive() if progress is None else progress):
        yield active_callback
        return
    has_finished = threading.Event()
    line_format = "Fitting: {n:,} sweeps [{elapsed}]"
    with tqdm(bar_format=line_format, leave=False, delay=DELAY, miniters=0) as line:

        def refresh_line() -> None:
            """Keep the clock running during compilation, and in stages without sweeps."""
            while not has_finished.wait(REFRESH_INTERVAL):
                line.update(0)

        timer = threading.Thread(target=refresh_line, daemon=True)
        timer.start()
        try:
            with _ACTIVE_CALLBACK.set(line.update):
                yield line.update
        finally:
            has_finished.set()
            timer.join()

"""Progress reports for long-running operations."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_LINE_INTERVAL_SECONDS = 10
_shared_bar: ContextVar[Any] = ContextVar("shared_bar", default=None)


def track_progress(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """Report progress on stderr: as a bar on a terminal, and as plain lines in a pipe or a file.

    Args:
        items: The iterable to wrap, or None for a caller that calls `update`.
        description: The label of the operation.
        **options: Arguments of `tqdm`. By default a bar appears after two seconds and is erased at the end.

    Returns:
        A `tqdm` object. It is disabled in a worker process, whose parent reports the progress.
    """
    from multiprocessing import parent_process

    from tqdm import tqdm

    options = {"delay": 2, "mininterval": 0.5, "leave": False, "disable": bool(parent_process())} | options
    if _shared_bar.get() is not None:
        return _define_nested_reporter()(items, description, **options | {"delay": 0, "leave": False})
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(items, description, **options)
    options |= {"mininterval": _LINE_INTERVAL_SECONDS, "miniters": 0, "leave": False}
    options |= {} if "bar_format" in options else {"ncols": 0}
    return _define_line_reporter()(items, description, **options)


@contextmanager
def share_progress_bar(description: str, total: int) -> Iterator[Any]:
    """Yield a bar of `total` items. The operations in the block report on it, in place of their own bars."""
    layout = "{desc}: {n}/{total} [{elapsed}{postfix}]"  # No remaining time: the first item costs the most.
    with track_progress(None, description, total=total, miniters=0, bar_format=layout) as bar:
        bar.operations = {}
        token = _shared_bar.set(_shared_bar.get() or bar)
        try:
            yield bar
        finally:
            _shared_bar.reset(token)


@functools.cache
def _define_nested_reporter() -> type:
    from tqdm import tqdm

    class NestedReporter(tqdm):
        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            """Show every open operation on the shared bar. An empty `msg` closes this one."""
            if (bar := _shared_bar.get()) is not None:
                bar.operations[id(self)] = f"{self.desc} {self.n}/{self.total or '?'}"
                if msg is not None or self.total == 0:
                    del bar.operations[id(self)]
                bar.set_postfix_str(", ".join(bar.operations.values()), refresh=False)
                bar.update(0)
            return False

    return NestedReporter


@functools.cache
def _define_line_reporter() -> type:
    """Define the subclass on first use, so that `import ope` does not import tqdm."""
    from tqdm import tqdm

    class LineReporter(tqdm):
        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            """Print a line without carriage returns or escape codes. An empty `msg` would erase a bar."""
            if msg is None:
                print(self, file=self.fp)
            return False

    return LineReporter

"""Guards that keep an error or a signal from destroying finished work."""

import signal
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def forgiving(what: str) -> Iterator[None]:
    """Turn an error into a warning. A block with collective calls must fail on all ranks alike."""
    try:
        yield
    except Exception as error:
        cause = "".join(traceback.format_exception_only(error)).strip()
        warnings.warn(f"{what} was left out, because of {cause}", stacklevel=3)


@contextmanager
def noting(numbers: Iterable[int]) -> Iterator[set[int]]:
    """Collect these signals as they arrive, in place of handling them."""
    arrived: set[int] = set()
    with ExitStack() as handlers:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            earlier = signal.signal(number, lambda number, _: arrived.add(number))
            handlers.callback(signal.signal, number, earlier or signal.SIG_DFL)
        yield arrived


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the block has ended."""
    with noting([signal.SIGINT]) as arrived:
        yield
    for number in arrived:
        signal.raise_signal(number)

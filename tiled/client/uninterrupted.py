"""Runs a change of several steps where Ctrl-C and alarms cannot stop it half-way.

Python runs signal handlers only on the main thread, and there between any two of its steps. A
handler that raises would leave a lock held, or a channel between two attachments.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def uninterrupted(
    function: Callable[Arguments, Result], *given: Arguments.args, **named: Arguments.kwargs
) -> Result:
    """From the main thread it calls on another, which goes on if the wait for it is interrupted."""
    if _thread.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return function(*given, **named)
    results: list[Result] = []
    errors: list[BaseException] = []
    claim, done = _thread.allocate_lock(), _thread.allocate_lock()

    def run() -> None:
        if claim.acquire(blocking=False):
            try:
                results.append(function(*given, **named))
            except BaseException as error:
                errors.append(error)
            finally:
                done.release()

    done.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the process may start no more threads, or is exiting
        run()
    done.acquire()
    if errors:
        raise errors.pop()
    return results[0]

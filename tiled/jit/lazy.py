"""Set-up that happens on first use."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def once(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """As `functools.cache`, but threads that make the first call together all get one result.

    Each of them may run the function, and the other results are dropped. It takes no lock, so a
    fork cannot leave one held.
    """
    results: dict[Any, Result] = {}

    @functools.wraps(function)
    def cached(*arguments: Parameters.args, **named: Parameters.kwargs) -> Result:
        key = arguments, frozenset(named.items())
        if key not in results:
            results.setdefault(key, function(*arguments, **named))
        return results[key]

    return cached

"""Holds a public function's arguments to its annotations, so that a wrong one is named before any work is done."""

import difflib
import functools
import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

from vit_deploy.errors import BadInput

P = ParamSpec("P")
Result = TypeVar("Result")

_WORDS: dict[object, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Sequence: "a list",
    Mapping: "a dict",
}


def checked_arguments(function: Callable[P, Result]) -> Callable[P, Result]:
    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> Result:
        signature = inspect.signature(function)
        if unknown := [name for name in kwargs if name not in signature.parameters]:
            near = difflib.get_close_matches(unknown[0], signature.parameters, 1)
            hint = f" Did you mean `{near[0]}`?" if near else ""
            raise BadInput(f"{function.__name__} has no option called {unknown[0]}.{hint}")
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise BadInput(f"{function.__name__} is called wrongly: {error}.") from None
        hints = get_type_hints(function)
        for name, value in given.items():
            require_type(name, value, hints.get(name, Any))
        return function(*args, **kwargs)

    return checked


def require_type(name: str, value: object, hint: Any) -> None:
    if type(value) is not hint and not _fits(value, hint):
        raise BadInput(f"`{name}` takes {_in_words(hint)}, not {value!r:.60}.")


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    """NumPy's numbers and arrays stand for Python's numbers and lists."""
    if len(options := _options(hint)) > 1:
        return any(_fits(value, option) for option in options)
    kind = get_origin(hint) or hint
    if kind is Any or kind is Literal:
        return True
    plain = value.item() if getattr(value, "ndim", None) == 0 else value
    if kind is bool:
        return isinstance(plain, int) and plain in (0, 1)
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not isinstance(plain, bool)
    if kind is Sequence:
        is_list = hasattr(value, "__len__") and hasattr(value, "__iter__") and getattr(value, "ndim", 1) == 1
        return (
            is_list and not isinstance(value, bytes | Mapping) and all(_fits(item, get_args(hint)[0]) for item in value)
        )
    return isinstance(value, kind)


def _in_words(hint: Any) -> str:
    kinds = [get_origin(option) or option for option in _options(hint) if option is not type(None)]
    if os.PathLike in kinds:
        kinds = [kind for kind in kinds if kind is not str]
    return " or ".join(dict.fromkeys(_WORDS.get(kind) or f"a {kind.__name__}" for kind in kinds))

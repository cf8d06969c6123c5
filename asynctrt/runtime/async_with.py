"""Async context managers that say so when they are awaited, or entered by a plain `with`."""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class AsyncWithOnly:
    __slots__ = ()
    _made_by: str

    if not TYPE_CHECKING:  # A type checker should go on refusing both.

        def __await__(self) -> NoReturn:
            call = f"{self._made_by}(...)"
            raise TypeError(f"{call} cannot be awaited; use `async with {call} as ...:`")

        def __enter__(self) -> NoReturn:
            raise TypeError(
                f"use `async with {self._made_by}(...) as ...:`; "
                "code that is not async can open its pool with asynctrt.open_blocking"
            )

        def __exit__(self, *exc_info: object) -> None:
            """Python looks for this before it calls `__enter__`."""


def async_with_only(
    function: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T]]:
    """In place of `asynccontextmanager`."""
    make = asynccontextmanager(function)

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> AbstractAsyncContextManager[T]:
        return _Block(make(*arguments, **options), function.__name__)

    return call


class _Block(AsyncWithOnly, Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T], made_by: str) -> None:
        self._manager, self._made_by = manager, made_by

    def __aenter__(self) -> Coroutine[Any, Any, T]:
        return self._manager.__aenter__()

    def __aexit__(self, *exc_info: Any) -> Coroutine[Any, Any, bool | None]:
        return self._manager.__aexit__(*exc_info)

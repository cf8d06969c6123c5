"""What takes a request: a `Runner`, straight to its model, or the `Router`, by way of stages."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from asynctrt.admission.selection import Names, Selection
from asynctrt.admission.state import RequestState


class Way(Protocol):
    """A runner binds the first four straight to compiled code."""

    @property
    def admit(self) -> Callable[[Any], RequestState]:
        """Checks that the pool is open, and then the inputs."""

    @property
    def submit(self) -> Callable[[RequestState], None]: ...

    @property
    def submit_and_wait(self) -> Callable[[RequestState], Any]:
        """Returns what to await, or None if the request has ended already."""

    @property
    def check_options(
        self,
    ) -> Callable[[RequestState, float | None, float, Names | None, bool | Names], None]: ...

    def select(self, request: RequestState, selection: Selection) -> None: ...

    def cancel(self, request: RequestState, why: str = "") -> bool:
        """Returns False if it had already ended."""

    def copy_at_once(self, request: RequestState, *, is_held: bool) -> bool:
        """Whether a map's source may now reuse its buffers. If `is_held`, it never does."""

    async def copy(self, request: RequestState) -> None:
        """After a no."""

    def kept_open(self) -> AbstractContextManager[None]:
        """For an `await` between admitting a request and submitting it."""

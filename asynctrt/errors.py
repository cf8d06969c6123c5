"""The errors that asynctrt raises."""


class AsyncTRTError(Exception):
    """The root of every error below."""


class InputError(AsyncTRTError, ValueError):
    """A request or an option is not acceptable. The pool and other requests are unharmed."""


class ModelError(AsyncTRTError):
    """The model cannot be read, built or served as asked."""


class DeviceError(AsyncTRTError):
    """The GPU, its driver or a runtime library is missing or has failed."""


class OverloadedError(AsyncTRTError):
    """`max_queue` requests are already waiting."""


class PoolClosedError(AsyncTRTError):
    """The pool was closed before it could answer."""


class RequestCancelledError(AsyncTRTError):
    """The result was asked of a request that `Request.cancel()` had ended."""


class OutOfMemory(AsyncTRTError):
    """Private. With fewer streams or smaller batches, the same thing might succeed."""


class DeviceFullError(DeviceError, OutOfMemory):
    """The GPU or the host has too little free memory."""


class ModelTooLargeError(ModelError, OutOfMemory):
    """The model does not fit in `memory_limit`, or TensorRT has no room to build it."""


class RefusedError(ModelError):
    """Private. TensorRT cannot take the graph, perhaps because of these nodes or tensors."""

    def __init__(self, problem: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(problem)
        self.names = names


class WrongAnswerError(RefusedError):
    """Private. The engine does not compute the graph, at inputs of these shapes."""

    def __init__(
        self, fault: str, shapes: tuple[tuple[int, ...], ...] = (), names: tuple[str, ...] = ()
    ) -> None:
        super().__init__(fault, names)
        self.shapes = shapes


def pip_install(extra: str) -> str:
    """The command that adds an extra. Double quotes suit every shell, Windows' included."""
    return f'pip install "asynctrt[{extra}]"'

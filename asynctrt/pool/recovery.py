"""What becomes of a batch that failed."""

import traceback

from asynctrt.errors import AsyncTRTError, InputError, ModelError
from asynctrt.pool.batch import Batch


def recover(batch: Batch, error: Exception) -> list[Exception | None]:
    """Return each part's error, or None where it has its answer after all.

    Blocks. If this raises, the slot could not be brought to rest, and the device is lost.
    """
    batch.slot.wait()
    # One request's values can fail a whole launch. The others must not pay for them.
    alone = batch.each_part_alone() if isinstance(error, InputError | ModelError) else None
    if alone is None:
        return [error] * len(batch.parts)

    errors: list[Exception | None] = []
    for part in alone:
        try:
            part.stage()
            part.launch_is_quick()  # If it is not, the loop must know to keep off this stream.
            part.launch()
            part.slot.wait()
            part.split(part.slot.outputs())
        except Exception as own_error:
            batch.slot.wait()
            errors.append(own_error)
        else:
            errors.append(None)
    return errors


def for_caller(error: BaseException) -> AsyncTRTError:
    """An error for one caller alone: a shared one would gather everyone's tracebacks."""
    if isinstance(error, AsyncTRTError):
        own = type(error)(*error.args)
        own.__cause__ = error.__cause__
    else:
        own = AsyncTRTError(f"the request failed unexpectedly: {error!r}")
        own.__cause__ = error
    clear_frames(error)
    return own


def clear_frames(error: BaseException) -> None:
    """Whoever keeps an error must not keep a builder, an engine or a view of a buffer with it."""
    failures = [error]
    for failure in failures:
        traceback.clear_frames(failure.__traceback__)
        earlier = (failure.__cause__, failure.__context__)
        failures += [other for other in earlier if other is not None and other not in failures]

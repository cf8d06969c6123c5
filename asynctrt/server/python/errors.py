"""Errors as Triton's Python models raise and return them."""

_STATUSES = {2: 404, 3: 400, 4: 503, 5: 501, 6: 400, 7: 499}
_CODES = {404: 2, 400: 3, 429: 4, 503: 4, 504: 4, 501: 5, 499: 7}


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def __str__(self) -> str:
        return self._message

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code


def status_of(error: TritonError) -> int:
    return _STATUSES.get(error.code(), 500)


def error_for(status: int, message: str) -> TritonError:
    return TritonError(message, _CODES.get(status, TritonError.INTERNAL))

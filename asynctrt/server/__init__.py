"""Pools behind the Open Inference Protocol, as Triton and KServe speak it."""

try:
    from asynctrt.server.mounted_app import app
except ImportError as error:
    raise ImportError(
        f'asynctrt.server needs the serve extra ({error}); `pip install "asynctrt[serve]"`'
    ) from error

__all__ = ["app"]

"""Triton's Python models.

`instances`, `model`, `queue` and `process` run in the models' process. The rest run in an
instance's own, where `api` is imported as `triton_python_backend_utils`.
"""

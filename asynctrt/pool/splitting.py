"""Giving each request of a batch a copy of its own rows of the outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from asynctrt.pool.job import Job
from asynctrt.pool.routing import check_joins
from asynctrt.pool.staging import LARGE_ALLOCATION
from asynctrt.scheduling.queue import Part
from asynctrt.spec import Array

# malloc reuses blocks up to this size, so they do not fault, and more of them is still quick.
_RECYCLED = 128 << 10
_MOST_RECYCLED = 4 << 20


def splits_quickly(outputs: Sequence[Array], requests: int) -> bool:
    size = sum([output.nbytes for output in outputs])
    return size <= LARGE_ALLOCATION or size <= min(_RECYCLED * requests, _MOST_RECYCLED)


def give_all(job: Job, outputs: Mapping[str, Array]) -> None:
    for name, output in outputs.items():
        if job.selection is None or name in job.selection.downloaded:
            job.outputs[name] = output.copy()


def give_one_row_each(jobs: Sequence[Job], outputs: Mapping[str, Array]) -> None:
    """The usual case. What would be trimmed from a padded request is not copied."""
    for name, output in outputs.items():
        for job, row in zip(jobs, output[:, None], strict=False):
            kept = job.cut and job.cut.kept.get(name)
            job.outputs[name] = (row[kept] if kept else row).copy()
    for job in jobs:
        job.cut = None  # Nothing is left to trim.


def give_by_part(
    parts: Sequence[Part[Job]], spans: Sequence[slice], outputs: Mapping[str, Array]
) -> None:
    for (job, start, stop), span in zip(parts, spans, strict=True):
        for name, output in outputs.items():
            if job.ended or not (job.selection is None or name in job.selection.downloaded):
                pass
            elif stop - start == job.rows:
                job.outputs[name] = output[span].copy()
            else:
                _rejoin(job, name, output[span], start)


def _rejoin(job: Job, name: str, rows: Array, start: int) -> None:
    shape = (job.rows, *rows.shape[1:])
    # Two threads may bring the first rows at once, and setdefault is atomic.
    joined = job.outputs.get(name)
    if joined is None:
        joined = job.outputs.setdefault(name, np.empty(shape, rows.dtype))
    check_joins(name, joined.shape, shape)
    joined[start : start + len(rows)] = rows

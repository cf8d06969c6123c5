"""Where onnx's reference evaluator, which runs the engines, differs from TensorRT."""

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_loop


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class LSTM(OpRun):
    """Forwards, from a given state, and with no bias. Older releases give no cell state."""

    def _run(self, steps, w, r, bias, lengths, h, c, *, direction, layout, **_):
        assert (bias, lengths, direction, layout) == (None, None, "forward", 0)
        each = []
        for x in steps:
            admit, show, keep, new = np.split(x @ w[0].T + h @ r[0].T, 4, axis=-1)
            c = sigmoid(keep) * c + sigmoid(admit) * np.tanh(new)
            each.append(h := sigmoid(show) * np.tanh(c))
        return np.stack(each), h, c


class Gather(OpRun):
    """An index is cut to 32 bits, and one that is out of range gives zeros."""

    def _run(self, table, indices, axis=0):
        indices, size = indices.astype(np.int32), table.shape[axis]
        zeros = [(0, own == axis % table.ndim) for own in range(table.ndim)]
        indices = np.where((-size <= indices) & (indices < size), indices % max(size, 1), size)
        return (np.take(np.pad(table, np.int64(zeros)), indices, axis),)


class GatherElements(OpRun):
    """Older releases take only one element from a long axis."""

    def _run(self, data, indices, axis=0):
        within = [
            slice(None if n == axis % data.ndim else own) for n, own in enumerate(indices.shape)
        ]
        return (np.take_along_axis(data[tuple(within)], indices % data.shape[axis], axis),)


class Loop(op_loop.Loop):
    """With no condition, it takes all its turns."""

    op_domain = ""

    def _run(self, count, going, *carried, **settings):
        results = super()._run(
            count, np.array(True) if going is None else going, *carried, **settings
        )
        scans = results[len(carried) :]
        if going is None:  # It joins each turn's matrices where it should stack them.
            scans = [own.reshape(int(count), -1, own.shape[-1]) for own in scans]
        return (*results[: len(carried)], *scans)

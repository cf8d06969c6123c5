"""ONNX Runtime on the user's graph, with none of the rewrites that are made for speed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from asynctrt.backends.cpu import CpuBackend
from asynctrt.checking.exercises import take_rows
from asynctrt.findings import Edits
from asynctrt.planning.plan import Plan
from asynctrt.runtime.progress import Progress
from asynctrt.spec import Array, Shapes


class Reference:
    def __init__(self, plan: Plan, *, keeps_edits: bool = False) -> None:
        """Raises ModelError if ONNX Runtime cannot load it. A batch needs it to keep the edits."""
        edits = plan.findings.edits
        own = Edits(unzips=edits.unzips, optional=edits.optional, ranks=edits.ranks)
        own = edits if keeps_edits else own
        plain = {"streams": 1, "memory_limit": None, "refittable": False, "state": None}
        options = replace(plan.options, **plain, progress=Progress())  # type: ignore[arg-type]
        self._plan = replace(plan, options=options, findings=replace(plan.findings, edits=own))
        self._takes_one_row = bool(edits.freed and not keeps_edits)
        self._dtypes = {
            tensor.name: tensor.dtype for tensor in plan.source.tensors(plan.findings)[0]
        }
        self._backend = CpuBackend(self._plan)
        plan.source.check_unchanged()
        self.profiles, self.outputs = self._backend.profiles, self._backend.outputs

    def run(
        self, inputs: Mapping[str, Array], values: Shapes, *, rounds: bool = False
    ) -> dict[str, Array]:
        """With `rounds`, each call makes other rounding errors, somewhat larger than a GPU's."""
        backend, signature = self._rounding if rounds else self._backend, self.profiles.signature
        given = self.profiles.defaults() | dict(inputs)
        arrays = [
            given[s.name].astype(self._dtypes[s.name], copy=False) for s in self.profiles.data
        ]
        names = [spec.name for spec in backend.outputs]
        if not self._takes_one_row:
            return dict(zip(names, backend.run(arrays, values), strict=True))
        rows = range(signature.rows(tuple(array.shape for array in arrays)))
        each = [backend.run(take_rows(signature, arrays, np.array([n])), values) for n in rows]
        return {
            name: np.concatenate(parts, signature[name].batch or 0)
            for name, parts in zip(names, zip(*each, strict=True), strict=True)
        }

    def close(self) -> None:
        self._backend.close()
        if rounding := vars(self).get("_rounding"):
            rounding.close()

    @cached_property
    def _rounding(self) -> CpuBackend:
        from asynctrt.graph import ir_model
        from asynctrt.graph.passes.rounding import add_rounding

        source = self._plan.source
        model = ir_model.read(source.outline)
        add_rounding(model, is_halved=bool(self._plan.options.precision))
        source = source.with_outline(ir_model.write(model).SerializeToString())
        return CpuBackend(replace(self._plan, source=source))

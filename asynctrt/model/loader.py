"""Loading a model until it is ready to serve, and freeing it. Both block."""

import logging
from contextlib import suppress

from asynctrt.backends.protocol import Backend
from asynctrt.backends.replicas import Replicas, close_all
from asynctrt.checking.examiner import Examiner
from asynctrt.cuda.captures import disturbing
from asynctrt.errors import WrongAnswerError
from asynctrt.graph.source import Source
from asynctrt.memory import reclaim
from asynctrt.memory.pages import Pages
from asynctrt.model.devices import gpus_for, load_backend
from asynctrt.model.first_error import first_wrong_tensor
from asynctrt.model.loaded import LoadedModel
from asynctrt.options import Options
from asynctrt.planning.candidates import first_that_works, plans
from asynctrt.planning.memory import with_pages
from asynctrt.planning.plan import Plan
from asynctrt.runtime.failures import clear_frames

logger = logging.getLogger(__name__)


class Loader:
    """The loader owns its models, so that none is lost if a result never reaches the loop."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._devices = options.device
        self._backends: list[Backend] = []
        self._pages: dict[Backend, Pages] = {}

    def load(
        self, source: Source, options: Options | None = None, fewest_rows: int = 1
    ) -> LoadedModel:
        """By default, with the loader's options."""
        with disturbing():
            candidates = plans(source, options or self.options, fewest_rows)
            loaded = first_that_works(candidates, self._load_and_check, self._explained)
        if loaded.rows.kind == "faulty":
            logger.warning("batching is off, because %s", loaded.rows.reason)
        elif loaded.rows.kind == "unproven" and loaded.profiles.max_rows > 1:
            logger.warning("requests are not merged, because %s", loaded.rows.reason)
        elif loaded.rows.kind == "allowed" and not loaded.profiles.findings.rows.is_proven:
            logger.info("requests are merged on your word: %s", loaded.rows.reason)
        self._backends.append(loaded.backend)
        return loaded

    def _load_and_check(self, plan: Plan) -> LoadedModel | None:
        backends: list[Backend] = []
        is_kept = False
        if self._devices == ("auto",):  # Later plans and models go to the same device.
            self._devices = tuple(map(str, gpus_for(plan.source, self._devices))) or ("cpu",)
        try:
            for device in self._devices:
                backends.append(load_backend(plan, device))
            plan.source.check_unchanged()
            loaded = LoadedModel(Replicas(backends) if backends[1:] else backends[0], plan)
            if loaded.batching or plan.is_plainest:
                self._give_pages(loaded, plan.options)
                is_kept = True
                return loaded
            logger.info("a plainer plan is tried, because with this one: %s", loaded.rows.reason)
            return None
        except BaseException as error:
            clear_frames(error)
            raise
        finally:
            if not is_kept:
                close_all(backends)
                reclaim.flush()

    def _explained(self, plan: Plan, error: WrongAnswerError) -> WrongAnswerError:
        advice = "or pass check=False to serve it as it is"
        if not plan.source.is_onnx:
            return WrongAnswerError(f"{error}. Open the ONNX model instead, {advice}", error.shapes)
        plan.options.progress.begin("Looking for the first wrong tensor")
        examiner = Examiner(plan)
        try:
            arrays = examiner.inputs(error.shapes)
        finally:
            examiner.rest()
        inputs = {spec.name: array for spec, array in zip(plan.profiles.data, arrays, strict=True)}
        name, where = first_wrong_tensor(
            plan, self._devices[0], inputs, error.shapes[len(arrays) :]
        )
        problem = f"{error}; {where}. Let it fall back, {advice}"
        return WrongAnswerError(problem, error.shapes, (name,) if name else ())

    def _give_pages(self, model: LoadedModel, options: Options) -> None:
        """A successor with the same state takes over the arena, and so the open sequences."""
        if model.state is None or (layout := model.page_layout) is None:
            return
        backend, pages = model.backend, next(reversed(self._pages.values()), None)
        if pages is not None and pages.layout.tensors != layout.tensors:
            pages = None
        backend.memory = with_pages(backend.memory, pages.layout if pages else layout, options)
        pages = pages or Pages(layout, backend.memory.sequences, backend.gpus)
        model.state.pages = self._pages[backend] = pages

    def unload(self, *backends: Backend) -> None:
        """Free these, or all. Their slots must be given no more work."""
        mine = []
        for backend in backends or self._backends[:]:
            with suppress(ValueError):
                self._backends.remove(backend)
                mine.append(backend)
        try:
            close_all(mine)
        finally:
            for pages in [self._pages.pop(backend, None) for backend in mine]:
                if pages is not None and pages not in self._pages.values():
                    pages.close()
            if any(backend.gpu is not None for backend in mine):
                reclaim.flush()

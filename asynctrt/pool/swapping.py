"""`Pool.swap`: load beside the old model, compare, switch between two batches, free the old."""

import dataclasses
import logging
from collections.abc import Callable
from functools import partial

from asynctrt.backends.progress import Progress
from asynctrt.backends.source import Model
from asynctrt.pool.changes import Change
from asynctrt.pool.compatibility import check_replacement
from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.serving import Loader, Served

logger = logging.getLogger(__name__)


class Swap(Change):
    def __init__(
        self, dispatcher: Dispatcher, loader: Loader, model: Model, original: Served
    ) -> None:
        """`original` is the model that the pool opened, whose interface it keeps."""
        super().__init__(dispatcher)
        self._loader = loader
        self._model = model
        self._original = original
        self._progress = Progress()

    def begin(self, give_way: Callable[[], None]) -> None:
        self._give_way = give_way
        self.dispatcher.in_background(self._load, self._loaded)

    def end(self, error: BaseException | None) -> None:
        super().end(error)
        self._progress.stop.set()

    def _load(self) -> Served:
        options = dataclasses.replace(self._loader.options, progress=self._progress)
        source = self._loader.identify(self._model)
        if not source.is_onnx:  # It is built already.
            profiles = options.profiles if len(options.profiles) == 1 else ({},)
            options = dataclasses.replace(
                options, precision=None, workspace=None, profiles=profiles
            )
        new = self._loader.load(source, options)
        try:
            check_replacement(self._original, new, source)
        except BaseException:
            self._loader.unload(new.backend)
            raise
        return new

    def _loaded(self, new: Served, error: Exception | None) -> None:
        if error is not None:
            if not self.ended:
                logger.warning("the old model serves on, because the swap failed: %s", str(error))
            self.end(error)
            self._give_way()
        else:
            self.dispatcher.pause(partial(self._switch, new), until_idle=False)

    def _switch(self, new: Served) -> None:
        slots = self.dispatcher.slots
        if self.ended:
            self._free(new)
        else:
            slots.switch(new, on_drained=partial(self._free, slots.served))
            self.dispatcher.workers.most = 2 * len(slots.free)
            self.dispatcher.relay.meter.swaps += 1
            logger.info("the new model is serving")
        self.dispatcher.resume()

    def _free(self, served: Served) -> None:
        self.dispatcher.in_background(partial(self._loader.unload, served.backend), self._freed)

    def _freed(self, _: None, error: Exception | None) -> None:
        if error is not None:
            logger.warning("a model that was swapped out was not wholly freed: %s", str(error))
        self.end(None)
        self._give_way()

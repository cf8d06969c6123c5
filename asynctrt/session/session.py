"""The session as its users see it."""

import copy
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from typing_extensions import Self

from asynctrt.blocking.client import BlockingPool, open_blocking
from asynctrt.errors import InputError, ModelError, PoolClosedError
from asynctrt.graph import onnx_file
from asynctrt.graph.models import Model, read
from asynctrt.memory.tensor import Tensor
from asynctrt.model.devices import settled
from asynctrt.options import DECLARATIONS, Options
from asynctrt.planning.range_search import needs_a_call
from asynctrt.session.binding import IOBinding, idle_session, ort_value
from asynctrt.session.interface import Interface
from asynctrt.session.metadata import ModelMetadata, NodeArg, metadata_of
from asynctrt.session.providers import (
    ProviderOptions,
    Providers,
    device_for,
    in_use,
    listed,
)

# These would make the inputs or outputs differ from the file's.
_NOT_FOR_A_SESSION = ("before", "after", "state", "max_sequences")
_IGNORED = ("disabled_optimizers", "enable_fallback", "read_config_from_model")  # ONNX Runtime's.


class InferenceSession:
    """ONNX Runtime's session, served by a pool. Calls from several threads merge.

    It closes by `close()`, when nothing refers to it any more, or at exit.

    If a length is variable and has no range, the model opens at the first call. A pickled session
    opens the model again, and one that has opened cannot be used across a fork.

    Args:
        model: An ONNX model, as a path or bytes. `path_or_bytes` is ONNX Runtime's name for it.
        sess_options: Ignored.
        providers: Only a GPU provider's `device_id` is used, here or in `provider_options`. Even
            `["CPUExecutionProvider"]` runs on a GPU if there is one, unless `device="cpu"`.
        pool_options: Those of `open_pool`.
    """

    def __init__(
        self,
        model: Model | None = None,
        sess_options: object = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        path_or_bytes: Model | None = None,
        **pool_options: Any,
    ) -> None:
        models = [given for given in (model, path_or_bytes) if given is not None]
        if len(models) != 1:
            raise InputError("InferenceSession takes one model, as a path or bytes")
        self._asked = listed(providers, provider_options)
        self._model, self._sess_options = models[0], sess_options
        pool_options = {name: own for name, own in pool_options.items() if name not in _IGNORED}
        self._pool_options = dict(pool_options)
        pool_options.setdefault("device", device_for(self._asked))
        self._options = options = _checked(pool_options)
        if options.device != ("auto",):  # A missing GPU shows now, and not at the first call.
            settled(options.device[0])
        # ONNX Runtime is done with the file once it has made a session, so callers may delete it.
        if not (source := read(models[0], options.exporting)).is_onnx:
            raise ModelError(
                f"{source} is a TensorRT engine, not ONNX; open it with open_blocking()"
            )
        self._model_path = source.path and os.fspath(source.path)  # Packages read this.
        self._metadata, self._interface = metadata_of(source.outline), Interface(source)
        self._given, self._is_closed = pool_options, False
        self._pool: BlockingPool | None = None
        self._opening = threading.Lock()
        if options.states_ranges or not needs_a_call(source, options):
            self._opened()

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs in that order, or all for None. `run_options` is ignored."""
        return self._run(self._interface.wanted(output_names), self._interface.feed(input_feed))

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        return list(map(ort_value, self.run(output_names, input_dict_ort_values)))

    def io_binding(self) -> IOBinding:
        return IOBinding()

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise InputError(
                "the binding is ONNX Runtime's; take one from io_binding(), or first set "
                "onnxruntime.IOBinding = asynctrt.session.IOBinding"
            )
        if not (targets := iobinding.targets):
            raise InputError("no output is bound; call bind_output() first")
        kept = [name for name, target in targets.items() if isinstance(target, Tensor)]
        iobinding.take(self._run(self._interface.wanted(targets), iobinding.inputs, kept))

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.optional)

    def get_session_options(self) -> Any:
        return (
            self._sess_options or onnx_file.require("onnxruntime", "its options").SessionOptions()
        )

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        """In ONNX Runtime's words. If only the CPU's was asked for, it is that, on any device."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        pool = self.pool
        return in_use(pool.device if pool else settled(self._options.device[0]), self._asked)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Another `device_id` opens the model again there, unless `device=` was passed."""
        asked = listed(providers, provider_options)
        if "device" not in self._pool_options and device_for(asked) != device_for(self._asked):
            moved = InferenceSession(
                self._model, self._sess_options, list(asked.items()), **self._pool_options
            )
            old = self._pool
            vars(self).update(vars(moved))
            if old is not None:
                old.close()
        self._asked = asked

    def enable_fallback(self) -> None:
        """ONNX Runtime's is between providers. For operators, see `fallback=`."""

    disable_fallback = enable_fallback

    @property
    def _sess(self) -> Any:
        return idle_session()

    @property
    def _providers(self) -> list[str]:
        return self.get_providers()

    @property
    def _provider_options(self) -> dict[str, dict[str, str]]:
        return self.get_provider_options()

    @property
    def pool(self) -> BlockingPool | None:
        """To print, or to ask for statistics. None until it has opened."""
        return self._pool

    def close(self) -> None:
        """Refuse new calls, finish the accepted ones, and free everything. It may be repeated."""
        with self._opening:
            self._is_closed = True
        if self._pool is not None:
            self._pool.close()

    def _run(
        self, names: list[str], feed: Mapping[str, Any], on_device: Sequence[str] = ()
    ) -> list[Any]:
        some = names if len(set(names)) < len(self._interface.outputs) else None
        pool = self._pool or self._opened()
        answer = pool.infer(feed, outputs=some, on_device=on_device or False)
        return [self._interface.presented(name, answer[name]) for name in names]

    def _opened(self) -> BlockingPool:
        """One that needs a call for its ranges opens only then, so it may be made before a fork."""
        with self._opening:
            if self._is_closed:
                raise PoolClosedError("the session is closed")
            if self._pool is None:
                self._pool = open_blocking(cast(Model, self._interface.source), **self._given)
                del self._interface.source
            return self._pool

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the model again, with a pool of its own."""
        return {"model": self._model, "providers": list(self._asked.items()), **self._pool_options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        InferenceSession.__init__(self, **state)


def _checked(given: Mapping[str, Any]) -> Options:
    """Now, although the pool may not open until the first call."""
    for name in given:
        if name in _NOT_FOR_A_SESSION:
            raise InputError(
                f"a session keeps the model's inputs and outputs, so it takes no {name}=; "
                "use open_blocking()"
            )
        if name not in DECLARATIONS:
            raise TypeError(f"InferenceSession takes the options of open_pool, and no {name}=")
    return Options.of(**given)

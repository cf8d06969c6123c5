"""The session as its users see it."""

import copy
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from typing_extensions import Self

from asynctrt.blocking.client import BlockingPool
from asynctrt.errors import InputError, ModelError
from asynctrt.graph.source import Model, read
from asynctrt.model.devices import settled
from asynctrt.options import DECLARATIONS, Options
from asynctrt.session.interface import Interface
from asynctrt.session.metadata import ModelMetadata, NodeArg, metadata_of
from asynctrt.session.pools import Pools
from asynctrt.session.providers import (
    ProviderOptions,
    Providers,
    device_for,
    in_use,
    listed,
)

# These would make the inputs or outputs differ from the file's.
_NOT_FOR_A_SESSION = ("before", "after", "state", "max_sequences")
_OFFERED = "run, get_inputs, get_outputs, get_modelmeta, get_providers and get_provider_options"


class InferenceSession:
    """ONNX Runtime's session, served by a pool. Calls from several threads merge.

    Free axes need no ranges: the pool opens at the first call, and a wider one replaces it when
    a call does not fit. It closes by `close()`, when nothing refers to it any more, or at exit.

    Args:
        model: An ONNX model, as a path or bytes. `path_or_bytes` is ONNX Runtime's name for it.
        sess_options: Ignored.
        providers: Only a GPU provider's `device_id` is used, here or in `provider_options`. Even
            `["CPUExecutionProvider"]` runs on a GPU if there is one, unless `device="cpu"`.
        pool_options: Those of `open_pool`. If they give any range, the session adds none.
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
        pool_options.setdefault("device", device_for(self._asked))
        self._options = options = _checked(pool_options)
        if options.device != ("auto",):  # A missing GPU shows now, and not at the first call.
            settled(options.device[0])
        # ONNX Runtime is done with the file once it has made a session, so callers may delete it.
        if not (source := read(models[0])).is_onnx:
            raise ModelError(
                f"{source} is a TensorRT engine, not ONNX; open it with open_blocking()"
            )
        self._metadata, self._interface = metadata_of(source.outline), Interface(source)
        self._pools = Pools(source, pool_options, options)

    def run(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs in that order, or all for None. `run_options` is ignored."""
        interface = self._interface
        names = interface.wanted(output_names)
        some = names if len(set(names)) < len(interface.outputs) else None
        answer, pool = self._pools.infer(interface.call(input_feed), some)
        found: dict[str, Any] = dict(answer)
        for name in interface.zipped.intersection(names):
            classes = pool.metadata[f"{name}.classes"]
            found[name] = [dict(zip(classes, row, strict=True)) for row in answer[name].tolist()]
        return [found[name] for name in names]

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._interface.outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._metadata)

    def get_providers(self) -> list[str]:
        """Where the model runs, in ONNX Runtime's words."""
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        pool = self.pool
        return in_use(pool.device if pool else settled(self._options.device[0]), self._asked)

    @property
    def pool(self) -> BlockingPool | None:
        """The newest pool, to print or to ask for statistics. None until one has opened."""
        return self._pools.newest

    def close(self) -> None:
        """Refuse new calls, finish the accepted ones, and free everything. It may be repeated."""
        self._pools.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session cannot be copied or sent to another process; make one there")

    if not TYPE_CHECKING:  # Or any name would pass a type checker.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(
                f"asynctrt.InferenceSession has no {name!r}; of ONNX Runtime's session it offers "
                f"{_OFFERED}",
                name=name,
            )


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

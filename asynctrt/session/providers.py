"""Between ONNX Runtime's execution providers and a pool's `device=`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from asynctrt.errors import InputError

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[Any, Any]]

_CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_TENSORRT = "TensorrtExecutionProvider"
_ON_A_GPU = (_CUDA, _TENSORRT, "NvTensorRTRTXExecutionProvider")


def listed(
    providers: Providers | None, options: ProviderOptions | None
) -> dict[str, dict[Any, Any]]:
    """Each provider's options, from either of the two ways to give them."""
    try:
        given = list(providers or ())
        if not isinstance(providers, str):
            pairs = zip(given, options or [{}] * len(given), strict=True)
            named = ((p, own) if isinstance(p, str) else p for p, own in pairs)
            return {name: dict(own) for name, own in named}
    except (TypeError, ValueError):
        pass
    raise InputError(
        "providers must be a list of names or of (name, options), and provider_options a dict "
        f"for each of them; not {providers!r} and {options!r}"
    )


def device_for(asked: Mapping[str, Mapping[Any, Any]]) -> str:
    """Packages ask for the CPU wherever their ONNX Runtime has no GPU, so that is not a choice."""
    ordinals = [own.get("device_id", 0) for name, own in asked.items() if name in _ON_A_GPU]
    return f"cuda:{ordinals[0]}" if ordinals and str(ordinals[0]) != "0" else "auto"


def in_use(device: str, asked: Mapping[str, object]) -> dict[str, dict[str, str]]:
    """Packages look here to see that they got the GPU they asked for, and where to put tensors."""
    if device == "cpu" or (asked and asked.keys().isdisjoint(_ON_A_GPU)):
        return {_CPU: {}}
    names = [_TENSORRT, *[_CUDA] * (_CUDA in asked)]
    return {name: {"device_id": device.partition(":")[2] or "0"} for name in names}

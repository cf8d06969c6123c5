"""A config as Triton's Python models read and complete it."""

import json
from collections.abc import Mapping
from typing import Any


class ModelConfig:
    """What `auto_complete_config` gets. It may add to the file, and may not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._config)

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (own := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"the config's max_batch_size of {own} is above {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("the config has sequence_batching, so it cannot have dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, set())

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        own = self._config.setdefault("model_transaction_policy", {})
        for name, value in transaction_policy_dict.items():
            if name != "decoupled" or own.setdefault(name, value) != value:
                raise ValueError(
                    f"the config's model_transaction_policy cannot have {name}={value}"
                )

    def _add(self, kind: str, given: Mapping[str, Any], more: set[str]) -> None:
        needed = {"name", "data_type", "dims"}
        if not needed <= given.keys() <= needed | more:
            raise ValueError(f"an {kind} has {sorted(needed | more)}, not {sorted(given)}")
        given = {**given, "dims": list(given["dims"])}
        if (known := _named(self._config, kind, given["name"])) is None:
            self._config[kind].append(given)
            return
        for name in ("data_type", "dims"):
            if known[name] not in ("TYPE_INVALID", [], given[name]):
                problem = f"has {name} {known[name]} in the config, not {given[name]}"
                raise ValueError(f"{kind} {given['name']!r} {problem}")
        known.update(given)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _named(model_config, "input", name)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return _named(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Mapping[str, Any]) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def _named(config: Mapping[str, Any], kind: str, name: str) -> Any:
    return next((own for own in config.get(kind, ()) if own["name"] == name), None)

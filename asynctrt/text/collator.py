"""Texts into padded rows of tokens, grouped by their buckets.

The rows are joined as bytes. numpy would let go of the GIL at each call, and beside a busy event
loop a thread waits long to have it back.
"""

import functools
import struct
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from asynctrt.admission.checker import misnamed
from asynctrt.errors import InputError
from asynctrt.pool.collation import Collated, listed, raw_input, raw_stage
from asynctrt.spec import FREE, DeclaredTensor, InputSpec, TensorSpec
from asynctrt.text.folder import TextModel
from asynctrt.text.graph import IDS, LOGIT, MASK, POSITIONS, TYPES
from asynctrt.text.tokenizer import Text, Tokenizer

TOKENS = "tokens"

_QUICK = 400  # Characters. They take less time than waking a thread does.
_SLOW = 1 << 16
_ROWS_KEPT = 4096


class _Prompted(str):
    """A text whose first tokens are left out of the pooling."""

    skipped: int


class TextCollator:
    """This is a `Collator`."""

    threads, lot = 3, 256

    def __init__(
        self,
        model: TextModel,
        tokenizer: Tokenizer,
        inputs: Sequence[DeclaredTensor],
        lengths: Sequence[int],
    ) -> None:
        """With no `lengths`, no text is padded."""
        self._model, self._tokenizer = model, tokenizer
        self._dtypes = {tensor.name: tensor.dtype for tensor in inputs}
        self._names = ["text"] if model.pooling else ["query", "text"]
        self.inputs: Mapping[str, InputSpec] = MappingProxyType(
            {name: raw_input(name) for name in self._names}
        )
        notes = [TensorSpec(TOKENS, np.dtype(np.int64), (FREE,))]
        notes += [] if model.pooling else [TensorSpec(LOGIT, np.dtype(np.float32), (FREE,))]
        self.notes: Mapping[str, TensorSpec] = {spec.name: spec for spec in notes}
        self.metadata: Mapping[str, Any] = {
            "max_tokens": model.limit,
            "pooling": model.pooling,
            "prompts": dict(model.prompts),
        }
        self.stage = raw_stage("tokenizers", "texts are tokenized together", "the model takes text")
        self._buckets = [
            next((own for own in lengths if own >= n), n) for n in range(model.limit + 1)
        ]
        self._is_plain = bool(model.pooling and not model.default_prompt)
        self._skipped = {own: self._length_of(own) for own in model.prompts.values()}
        self._row = functools.lru_cache(_ROWS_KEPT)(self._make_row)
        self._packer = functools.lru_cache(_ROWS_KEPT)(self._make_packer)

    def take(self, inputs: Any) -> tuple[list[Any], bool]:
        if type(inputs) is str and self._is_plain:
            return [inputs], len(inputs) > _SLOW
        if not isinstance(inputs, Mapping):
            if self._names[1:]:
                raise InputError("the model has the inputs ['query', 'text']; pass a dict of them")
            inputs = {"text": inputs}
        if problem := misnamed(inputs, self._names, [*self._names, "prompt"]):
            raise InputError(problem)
        *queries, texts = (_texts(name, inputs[name]) for name in self._names)
        is_slow = any(max(map(len, own), default=0) > _SLOW for own in (*queries, texts))
        prompt = self._prompt(inputs.get("prompt"))
        if not queries:
            return [self._after(prompt, text) for text in texts] if prompt else texts, is_slow
        if len(firsts := [prompt + query for query in queries[0]]) not in (1, len(texts)):
            raise InputError(f"there are {len(firsts)} queries for {len(texts)} texts; send one")
        return list(zip(firsts * (len(texts) // max(len(firsts), 1)), texts, strict=True)), is_slow

    def is_quick(self, items: Sequence[Any]) -> bool:
        return len(items) == 1 and sum(map(len, _parts(items[0]))) <= _QUICK

    def collate(self, items: list[Any]) -> Collated:
        tokenizer, texts = self._tokenizer, items
        if not self._model.pooling or max(map(len, items)) > tokenizer.long:
            texts = list(map(tokenizer.shortened, items))
        encodings, truncated = tokenizer.encode(texts)
        lengths, grouped = list(map(len, encodings)), dict[int, list[int]]()
        for number, length in enumerate(lengths):
            grouped.setdefault(self._buckets[length], []).append(number)
        groups, errors = list[tuple[Sequence[int], dict[str, Any]]](), dict[int, InputError]()
        for bucket, numbers in grouped.items():
            if not min(lengths[n] for n in numbers):
                empty = InputError("a text is empty, and this model has no token for that")
                errors |= {n: empty for n in numbers if not lengths[n]}
                numbers = [n for n in numbers if lengths[n]]
            if numbers:
                groups.append((numbers, self._feed(bucket, numbers, encodings, lengths, items)))
        return Collated(groups, {TOKENS: np.array(lengths, np.int64)}, errors, truncated)

    def _feed(
        self,
        bucket: int,
        numbers: list[int],
        encodings: list[Any],
        lengths: list[int],
        items: list[Any],
    ) -> dict[str, Any]:
        feed, row = {}, self._row
        for name, dtype in self._dtypes.items():
            if name == IDS:
                rows = [self._packer(name, lengths[n])(*encodings[n].ids) for n in numbers]
                pad = np.full(1, self._tokenizer.pad, dtype).tobytes()
                rows = [own + pad * (bucket - len(own) // len(pad)) for own in rows]
            elif name == TYPES and not self._model.pooling:
                rows = [self._packer(name, lengths[n])(*encodings[n].type_ids) for n in numbers]
                rows = [own.ljust(bucket * dtype.itemsize, b"\0") for own in rows]
            elif name in (TYPES, POSITIONS):
                rows = [row(name, bucket, bucket, 0)] * len(numbers)
            elif name == MASK or self._model.pools_prompt:
                rows = [row(name, bucket, lengths[n], 0) for n in numbers]
            else:
                rows = [
                    row(name, bucket, lengths[n], getattr(items[n], "skipped", 0)) for n in numbers
                ]
            feed[name] = np.ndarray((len(numbers), bucket), dtype, b"".join(rows))
        return feed

    def _make_packer(self, name: str, length: int) -> Any:
        return struct.Struct(f"{length}{self._dtypes[name].char}").pack

    def _make_row(self, name: str, bucket: int, length: int, skipped: int) -> bytes:
        row, pooling = np.zeros(bucket, self._dtypes[name]), self._model.pooling
        if name in (MASK, POSITIONS):
            row[:length] = 1 if name == MASK else range(length)
        elif name != TYPES and skipped < length:
            start, stop = {"cls": (skipped, skipped + 1), "last": (length - 1, length)}.get(
                str(pooling), (skipped, length)
            )
            row[start:stop] = 1 / (stop - start)
        return row.tobytes()

    def _prompt(self, given: object) -> str:
        if given is None:
            return self._model.default_prompt
        if len(names := _texts("prompt", given)) != 1 or names[0] not in self._model.prompts:
            raise InputError(f"'prompt' must name one of the model's: {list(self._model.prompts)}")
        return self._model.prompts[names[0]]

    def _after(self, prompt: str, text: str) -> str:
        if self._model.pools_prompt:
            return prompt + text
        (whole := _Prompted(prompt + text)).skipped = self._skipped[prompt]
        return whole

    def _length_of(self, prompt: str) -> int:
        ids = self._tokenizer.encode([prompt])[0][0].ids
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special)


def _texts(name: str, value: object) -> list[str]:
    texts = listed(name, value, (str, bytes), "a str")
    try:
        return [text.decode() if isinstance(text, bytes) else text for text in texts]
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} is not UTF-8: {error}") from None


def _parts(text: Text) -> tuple[str, ...]:
    return text if isinstance(text, tuple) else (text,)

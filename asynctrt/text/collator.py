"""Texts into padded rows of tokens, grouped by their buckets.

The rows are joined as bytes. numpy would let go of the GIL at each call, and beside a busy event
loop a thread waits long to have it back.
"""

import functools
import math
import struct
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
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
_LONGEST_KEPT = 4096  # Bytes.


class _Prompted(str):
    """A text whose first tokens are left out of the pooling."""

    skipped: int


class _Rows(dict[int, bytes]):
    """One input's rows in one bucket, by their lengths."""

    def __init__(self, make: Callable[[int], bytes]) -> None:
        self._make = make

    def __missing__(self, length: int) -> bytes:
        if len(row := self._make(length)) <= _LONGEST_KEPT:
            self[length] = row
        return row


class TextCollator:
    """This is a `Collator`."""

    threads, least, lot = 2, 128, 512

    def __init__(
        self,
        model: TextModel,
        tokenizer: Tokenizer,
        inputs: Sequence[DeclaredTensor],
        lengths: Sequence[int],
        spare: int,
    ) -> None:
        """With no `lengths`, no text is padded. A batch costs as much as `spare` more tokens."""
        self._spare = spare if lengths else 0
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
        self._rows = functools.cache(self._rows_of)
        self._pad = np.full(1, tokenizer.pad, self._dtypes[IDS]).tobytes()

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
        encodings, lengths, truncated = tokenizer.encode(texts)
        order = sorted(range(len(items)), key=lengths.__getitem__)
        rising, groups = sorted(lengths), list[tuple[Sequence[int], dict[str, Any]]]()
        start = stop = bisect_right(rising, 0)
        errors = dict.fromkeys(order[:start], InputError("the model has no token for empty text"))
        while stop < len(order):
            bucket = self._buckets[rising[stop]]
            stop = bisect_right(rising, bucket)
            longer = self._buckets[rising[stop]] if stop < len(order) else math.inf
            if (stop - start) * (longer - bucket) > self._spare:
                numbers, start = sorted(order[start:stop]), stop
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
        feed, own = {}, list(map(encodings.__getitem__, numbers))
        lengths = list(map(lengths.__getitem__, numbers))
        for name, dtype in self._dtypes.items():
            if name == IDS or (name == TYPES and not self._model.pooling):
                data = self._packed(own, lengths, bucket, name)
            elif name in (TYPES, POSITIONS):
                data = self._rows(name, bucket)[bucket] * len(own)
            elif name == MASK or self._model.pools_prompt:
                data = b"".join(map(self._rows(name, bucket).__getitem__, lengths))
            else:
                skipped = (getattr(items[n], "skipped", 0) for n in numbers)
                data = b"".join(
                    map(functools.partial(self._make_row, name, bucket), lengths, skipped)
                )
            feed[name] = np.ndarray((len(own), bucket), dtype, data)
        return feed

    def _packed(self, encodings: list[Any], lengths: list[int], bucket: int, name: str) -> bytes:
        dtype, field = self._dtypes[name], attrgetter("ids" if name == IDS else "type_ids")
        pad = self._pad if name == IDS else bytes(dtype.itemsize)
        ways = {
            n: (struct.Struct(f"{n}{dtype.char}").pack, pad * (bucket - n)) for n in set(lengths)
        }
        rows = zip(map(ways.__getitem__, lengths), map(field, encodings), strict=True)
        return b"".join([pack(*values) + rest for (pack, rest), values in rows])

    def _rows_of(self, name: str, bucket: int) -> _Rows:
        return _Rows(functools.partial(self._make_row, name, bucket, skipped=0))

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
    """Bytes that are not UTF-8 become surrogates, which the tokenizer then refuses."""
    texts = listed(name, value, (str, bytes), "a str")
    return [
        own.decode(errors="surrogateescape") if isinstance(own, bytes) else own for own in texts
    ]


def _parts(text: Text) -> tuple[str, ...]:
    return text if isinstance(text, tuple) else (text,)

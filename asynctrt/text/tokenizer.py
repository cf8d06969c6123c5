"""A model's own tokenizer, with one interface for the library's versions before and from 1.0."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from asynctrt.errors import InputError, ModelError
from asynctrt.graph import onnx_file
from asynctrt.text.folder import TextModel

Text: TypeAlias = str | tuple[str, str]
_Encode: TypeAlias = Callable[[Sequence[Text]], list[Any]]

_CHARACTERS_IN_A_TOKEN = 12  # Few texts have more, on average.


class Tokenizer:
    """Any thread may use it. The library works without the GIL, on all the cores."""

    def __init__(self, model: TextModel) -> None:
        self._library = onnx_file.require("tokenizers", "a text model", "text")
        self._model, self.limit = model, model.limit
        self.long = model.limit * _CHARACTERS_IN_A_TOKEN
        """A text of more characters than this is shortened before it is tokenized."""
        path = model.files.need("tokenizer.json")
        try:
            self._json = path.read_text("utf-8-sig")
            self._exact, self._over, self._far_over = (
                self._encoder(limit) for limit in (self.limit, self.limit + 1, self.limit + 64)
            )
        except Exception as error:  # The library raises plain exceptions.
            raise ModelError(f"cannot read tokenizer.json of {model.files}: {error}") from None
        del self._json

    def encode(self, texts: list[Text]) -> tuple[list[Any], list[int], int]:
        """The encodings, their lengths, and how many are cut. One token more shows those."""
        try:
            found = self._over(texts)
            lengths = list(map(len, found))
            cut = [n for n, length in enumerate(lengths) if length > self.limit]
            for number, own in zip(cut, self._exact([texts[n] for n in cut]), strict=True):
                found[number], lengths[number] = own, len(own)
        except (TypeError, UnicodeError):
            raise InputError("a text is not UTF-8, or has a lone surrogate") from None
        return found, lengths, len(cut)

    def shortened(self, text: Text) -> Text:
        """Enough of it for the tokens that are kept, with some to spare for a word that is cut."""
        if isinstance(text, tuple):  # Which of two long ones is the longer decides how they share.
            query, passage = text
            is_short = len(query.encode(errors="replace")) < self.limit
            return (query, str(self.shortened(passage))) if is_short else text
        size = self.long
        while size < len(text):
            part = text[-size:] if self._model.cuts_left else text[:size]
            if len(self._far_over([part.encode(errors="replace").decode()])[0]) >= self.limit + 64:
                return part
            size *= 4
        return text

    def _encoder(self, limit: int) -> _Encode:
        library, side = self._library, "left" if self._model.cuts_left else "right"
        own = library.Tokenizer.from_str(self._json)
        if self._model.lowers:
            steps = [library.normalizers.Lowercase(), *filter(None, [own.normalizer])]
            own.normalizer = library.normalizers.Sequence(steps)
        if hasattr(own, "compile"):
            own.padding, own.truncation = None, library.Truncation(limit, direction=side)
            own = own.compile()
            encode: _Encode = own.encode_batch
        else:
            own.no_padding()
            own.enable_truncation(limit, direction=side)
            encode = own.encode_batch_fast
        self.pad: int = own.token_to_id(self._model.pad_token or "") or 0
        self.special = {n for n, token in own.get_added_tokens_decoder().items() if token.special}
        return lambda texts: encode(texts) if texts else []

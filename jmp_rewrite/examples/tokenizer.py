"""A published tokenizer, set to encode the whole of a text and to add nothing to it."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers


class Tokenizer:
    """`start` has the tokens that the model expects before any text, such as Llama's BOS."""

    def __init__(self, settings: dict[str, Any], vocabulary_size: int) -> None:
        # A file keeps these from whatever job last saved it.
        settings = settings | dict(truncation=None, padding=None)
        if settings.get("model", {}).get("dropout"):
            settings["model"] = settings["model"] | dict(dropout=None)
        try:
            inner: Any = tokenizers.Tokenizer.from_str(json.dumps(settings))
            # From tokenizers 1.0, only a compiled one encodes. transformers 4 holds it below that.
            self._inner = inner.compile() if hasattr(inner, "compile") else inner
        except Exception as error:  # Below 1.0, it raises no subclass.
            raise ValueError(
                f"tokenizer.json cannot be read: {error}. Restore the published file, or upgrade "
                "tokenizers."
            ) from None
        self._vocabulary_size = vocabulary_size
        marked = list(self._inner.encode("a").ids)
        self.start = marked[: marked.index(self.encode("a")[0])]

    def encode(self, text: str) -> list[int]:
        tokens = list(self._inner.encode(text, add_special_tokens=False).ids)
        if (last := max(tokens, default=0)) >= self._vocabulary_size:  # JAX would clamp it.
            raise ValueError(
                f"The tokenizer gives {self._inner.id_to_token(last)!r} the id {last}, and the "
                f"model has only {self._vocabulary_size} tokens. Take it out of the text, or use "
                "the model's own tokenizer.json."
            )
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens)

"""The libraries that turn text into token ids, behind one interface."""

import importlib
import json
from abc import ABC, abstractmethod
from operator import attrgetter
from typing import Any

from rec.errors import RecError


def import_extra(module: str, *, needed_by: str) -> Any:
    """A package of the extra `tokenize`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        what = f"{needed_by} needs the package {module}, which cannot be imported: {error}"
        raise RecError(what, remedy="pip install 'rec-core[tokenize]'") from None


class Tokenizer(ABC):
    """Built from the content of its file. A text's ids depend on nothing but that text."""

    rows: int
    """One more than the greatest id."""

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with no padding and no marks for its start and end."""


class HuggingFace(Tokenizer):
    """A `tokenizer.json`, of any model."""

    def __init__(self, content: bytes) -> None:
        library = import_extra("tokenizers", needed_by="tokenizer_type bpe")
        if not hasattr(library, "CompiledTokenizer"):
            what = f"tokenizers {library.__version__} is too old"
            raise RecError(what, remedy="pip install 'rec-core[tokenize]'")
        try:
            settings = json.loads(content)
            settings["model"].pop("dropout", None)  # It would make the ids random.
            self._tokenizer = library.Tokenizer.from_str(json.dumps(settings)).compile()
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            remedy = "For a SentencePiece model, set tokenizer_type: sentencepiece."
            raise RecError(f"it is not a tokenizer.json: {error}", remedy=remedy) from None
        self.rows = max(self._tokenizer.get_vocab().values(), default=0) + 1

    def encode(self, texts: list[str]) -> list[list[int]]:
        try:
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, padding=None)
        except Exception as error:  # The library has no class of its own for these.
            remedy = "Check that the tokenizer has a token for unknown text."
            raise RecError(f"the tokenizer failed: {error}", remedy=remedy) from None
        return list(map(attrgetter("ids"), encodings))


class SentencePiece(Tokenizer):
    """A SentencePiece `.model`."""

    def __init__(self, content: bytes) -> None:
        library = import_extra("sentencepiece", needed_by="tokenizer_type sentencepiece")
        self._processor = library.SentencePieceProcessor()
        try:
            self._processor.load_from_serialized_proto(content)
        except (RuntimeError, ValueError, OSError):
            remedy = "For a tokenizer.json, set tokenizer_type: bpe."
            raise RecError("it is not a SentencePiece model", remedy=remedy) from None
        self.rows = self._processor.vocab_size()

    def encode(self, texts: list[str]) -> list[list[int]]:
        ids: list[list[int]] = self._processor.encode(texts, num_threads=1)  # Workers share out the cores.
        return ids

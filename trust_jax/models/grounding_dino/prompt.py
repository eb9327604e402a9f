"""Turning class names into one prompt, and remembering which tokens belong to which class."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Int

from trust_jax.errors import InputError
from trust_jax.models.bert import Text

# [CLS], [SEP], "." and "?" in BERT's vocabulary. transformers fixes these ids in the model too.
_DELIMITERS = (101, 102, 1012, 1029)
_UNKNOWN_TOKEN = "[UNK]"


class Prompt(NamedTuple):
    """The tokens of "first class. second class."

    Attributes:
        text: BERT's input. Positions count, and tokens attend, only within their own phrase.
        spans: Which tokens spell each class.
    """

    text: Text
    spans: Bool[np.ndarray, "classes tokens"]


def load_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    """Reads a checkpoint's tokenizer, without the padding or truncation it may have saved."""
    full, vocabulary = folder / "tokenizer.json", folder / "vocab.txt"
    try:
        if vocabulary.is_file() and not full.is_file():
            return tokenizers.Tokenizer.from_str(
                tokenizers.BertWordPieceTokenizer(str(vocabulary)).to_str()
            )
        tokenizer = tokenizers.Tokenizer.from_file(str(full))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"Cannot read tokenizer.json or vocab.txt in {folder}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def build_prompt(
    tokenizer: tokenizers.Tokenizer, classes: tuple[str, ...], max_tokens: int
) -> Prompt:
    """Joins the classes. Spans go by position, so one name may contain another."""
    phrases = [name.strip().lower() for name in classes]
    encoding = tokenizer.encode(". ".join(phrases) + ".")
    if len(encoding) > max_tokens:
        raise InputError(
            f"The {len(classes)} class names make a prompt of {len(encoding)} tokens, but the "
            f"model reads at most {max_tokens}. Use fewer or shorter names."
        )
    lengths = np.array([len(phrase) for phrase in phrases])[:, None]
    starts = np.cumsum(lengths + len(". "), axis=0) - lengths - len(". ")
    token_starts, token_ends = np.array(encoding.offsets).T
    spans = (token_starts < starts + lengths) & (token_ends > starts)
    for name, span in zip(classes, spans, strict=True):
        if not span.any():
            raise InputError(f"Class {name!r} has no characters that the model can read.")
        if _UNKNOWN_TOKEN in np.array(encoding.tokens)[span]:
            logging.getLogger(__name__).warning("The model's vocabulary cannot spell %r.", name)
    return Prompt(_in_phrases(np.array(encoding.ids)), spans)


def _in_phrases(token_ids: Int[np.ndarray, " tokens"]) -> Text:
    """A phrase runs up to and including a delimiter. Any other token stands alone."""
    indices = np.arange(len(token_ids))
    phrase_starts, start = indices.copy(), 0
    for end in np.flatnonzero(np.isin(token_ids[:-1], _DELIMITERS)).tolist():
        phrase_starts[start : end + 1], start = start, end + 1
    same_phrase = phrase_starts[:, None] == phrase_starts
    attention_bias = np.where(same_phrase, 0, -np.inf).astype(np.float32)
    return Text(token_ids, indices - phrase_starts, attention_bias)

"""Turning class names into prompts, and remembering which tokens belong to which class."""

import bisect
import itertools
import logging
import reprlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from jaxtyping import Bool, Float, Int

from trust_jax.errors import InputError
from trust_jax.filters.arrays import stack
from trust_jax.models.bert import Text

MAX_PROMPTS = 512
"""The most prompts that a vocabulary may be split into."""

# [CLS], [SEP], "." and "?" in BERT's vocabulary. transformers fixes these ids in the model too.
_DELIMITERS = (101, 102, 1012, 1029)
_UNKNOWN_TOKEN = "[UNK]"
_IGNORED = -1e30  # Finite, so that a softmax over nothing else gives no NaN.


class Prompt(NamedTuple):
    """The tokens of "first class. second class." Several prompts stack along a leading axis.

    Attributes:
        text: BERT's input. Positions count, and tokens attend, only within their own phrase.
        padding_bias: Added to a token's logits: 0, or so low for padding that it has no say.
        spans: Which tokens spell each class. A slot that holds no class has none.
    """

    text: Text
    padding_bias: Float[np.ndarray, "*prompts tokens"]
    spans: Bool[np.ndarray, "*prompts slots tokens"]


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


def build_prompts(
    tokenizer: tokenizers.Tokenizer, classes: tuple[str, ...], max_tokens: int
) -> Prompt:
    """Splits the classes, in order, into the fewest prompts that fit, and stacks those."""
    phrases = [f"{name.strip().lower()}." for name in classes]
    lengths = [len(tokenizer.encode(phrase, add_special_tokens=False)) for phrase in phrases]
    room = max_tokens - tokenizer.num_special_tokens_to_add(is_pair=False)
    if max(lengths) > room:
        raise InputError(
            f"Class {reprlib.repr(classes[np.argmax(lengths)])} takes {max(lengths)} tokens, "
            f"but the model's prompt has room for {room}. Shorten it."
        )
    groups = _split_evenly(lengths, room)
    if len(groups) > MAX_PROMPTS:
        raise InputError(
            f"The class names take {sum(lengths):,} tokens, or {len(groups)} prompts; the limit "
            f"is {MAX_PROMPTS} prompts. Use fewer or shorter names."
        )
    encodings = [tokenizer.encode(" ".join(phrases[group])) for group in groups]
    tokens, slots = max(map(len, encodings)), max(len(classes[group]) for group in groups)
    return stack(
        _padded(encoding, _spans(encoding, phrases[group], classes[group]), tokens, slots)
        for encoding, group in zip(encodings, groups, strict=True)
    )


def _split_evenly(lengths: list[int], room: int) -> list[slice]:
    """Cuts a list into the fewest runs whose sums fit `room`, with the least largest sum.

    Every prompt is padded to the longest, so that is the one to keep short.
    """

    def fill(limit: int) -> list[slice]:
        starts, used = [0], 0
        for index, length in enumerate(lengths):
            used += length
            if used > limit:
                starts.append(index)
                used = length
        return [slice(*ends) for ends in itertools.pairwise([*starts, len(lengths)])]

    fewest, limits = len(fill(room)), range(max(lengths), room + 1)
    return fill(limits[bisect.bisect_left(limits, True, key=lambda x: len(fill(x)) == fewest)])


def _spans(
    encoding: tokenizers.Encoding, phrases: list[str], classes: tuple[str, ...]
) -> Bool[np.ndarray, "classes tokens"]:
    """Spans go by position, so one name may contain another. They leave out its full stop."""
    widths = np.array([len(phrase) + len(" ") for phrase in phrases])[:, None]
    ends = np.cumsum(widths, axis=0)
    token_starts, token_ends = np.array(encoding.offsets).T
    spans = (token_starts < ends - len(". ")) & (token_ends > ends - widths)
    unknown = np.array(encoding.tokens) == _UNKNOWN_TOKEN
    for name, span in zip(classes, spans, strict=True):
        if not span.any():
            raise InputError(f"Class {name!r} has no characters that the model can read.")
        if unknown[span].any():
            logging.getLogger(__name__).warning("The model's vocabulary cannot spell %r.", name)
    return spans


def _padded(
    encoding: tokenizers.Encoding, spans: Bool[np.ndarray, "classes _"], tokens: int, slots: int
) -> Prompt:
    length = len(encoding)
    return Prompt(
        text=_in_phrases(np.array(encoding.ids), tokens),
        padding_bias=np.where(np.arange(tokens) < length, 0, _IGNORED).astype(np.float32),
        spans=np.pad(spans, [(0, slots - len(spans)), (0, tokens - length)]),
    )


def _in_phrases(token_ids: Int[np.ndarray, " length"], tokens: int) -> Text:
    """A phrase runs up to and including a delimiter. Any other token stands alone, padding too."""
    indices = np.arange(tokens)
    phrase_starts, start = indices.copy(), 0
    for end in np.flatnonzero(np.isin(token_ids[:-1], _DELIMITERS)).tolist():
        phrase_starts[start : end + 1], start = start, end + 1
    same_phrase = phrase_starts[:, None] == phrase_starts
    attention_bias = np.where(same_phrase, 0, -np.inf).astype(np.float32)
    padded_ids = np.pad(token_ids, (0, tokens - len(token_ids)))
    return Text(padded_ids, indices - phrase_starts, attention_bias)

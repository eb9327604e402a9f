import json

import numpy as np
import pytest
import torch
from transformers.models.grounding_dino import modeling_grounding_dino as reference

from tests.models.helpers import from_hub
from trust_jax.errors import InputError
from trust_jax.models.checkpoint import Checkpoint
from trust_jax.models.grounding_dino.prompt import build_prompt, load_tokenizer

NAMES = ("car", "Car Door", "containernumber", "T-shirt", "St. Bernard", "etc.", "who?", "İzmir")


@pytest.fixture(scope="module", params=["random", "bert"])
def tokenizer(request, checkpoint):
    if request.param == "random":
        return load_tokenizer(checkpoint("small"))
    return load_tokenizer(from_hub(Checkpoint, "google-bert/bert-base-uncased").folder)


def test_each_span_holds_exactly_its_names_tokens(tokenizer):
    prompt = build_prompt(tokenizer, NAMES, 256)
    assert prompt.spans.sum(0).max() == 1
    for name, span in zip(NAMES, prompt.spans, strict=True):
        alone = tokenizer.encode(name, add_special_tokens=False)
        assert prompt.text.token_ids[span].tolist() == alone.ids


def assert_phrases_match_transformers(text):
    mask, positions = reference.generate_masks_with_special_tokens_and_transfer_map(
        torch.tensor(text.token_ids)[None], torch.tensor(reference.SPECIAL_TOKENS)
    )
    np.testing.assert_array_equal(text.attention_bias == 0, mask[0])
    np.testing.assert_array_equal(text.positions, positions[0])


def test_phrases_match_transformers(tokenizer):
    assert_phrases_match_transformers(build_prompt(tokenizer, NAMES, 256).text)


def test_a_bare_custom_vocabulary(tmp_path, caplog):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n.\ncar\ndoor\n")
    prompt = build_prompt(load_tokenizer(tmp_path), ("Car door", "zebra"), 256)
    assert prompt.text.token_ids.tolist() == [2, 6, 7, 5, 1, 5, 3]
    assert_phrases_match_transformers(prompt.text)
    assert caplog.messages == ["The model's vocabulary cannot spell 'zebra'."]


def test_the_limit_is_exact_and_a_saved_truncation_is_ignored(edited):
    path = edited("small") / "tokenizer.json"
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": truncation}))
    tokenizer = load_tokenizer(path.parent)
    assert len(build_prompt(tokenizer, ("car", "bus"), 6).text.token_ids) == 6
    with pytest.raises(InputError, match="prompt of 6 tokens"):
        build_prompt(tokenizer, ("car", "bus"), 5)


def test_a_name_without_tokens_is_refused(tokenizer):
    with pytest.raises(InputError, match="no characters"):
        build_prompt(tokenizer, ("car", "\N{ZERO WIDTH SPACE}"), 256)

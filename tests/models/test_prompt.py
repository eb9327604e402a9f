import json

import jax
import numpy as np
import pytest
import torch
from transformers.models.grounding_dino import modeling_grounding_dino as reference

from tests.models.helpers import from_hub
from trust_jax.errors import InputError
from trust_jax.models.checkpoint import ModelCheckpoint
from trust_jax.models.grounding_dino.prompt import build_prompts, load_tokenizer

NAMES = ("car", "Car Door", "containernumber", "T-shirt", "St. Bernard", "etc.", "who?", "İzmir")


@pytest.fixture(scope="module", params=["random", "bert"])
def tokenizer(request, checkpoint):
    if request.param == "random":
        return load_tokenizer(checkpoint("small"))
    return load_tokenizer(from_hub(ModelCheckpoint, "google-bert/bert-base-uncased").folder)


def build_prompt(tokenizer, classes, max_tokens):
    prompts = build_prompts(tokenizer, classes, max_tokens)
    assert len(prompts.spans) == 1
    return jax.tree.map(lambda field: field[0], prompts)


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
    assert build_prompts(tokenizer, ("car", "bus"), 5).text.token_ids.shape == (2, 4)


@pytest.mark.parametrize("seed", range(5))
def test_long_lists_are_split_evenly_between_classes_and_nothing_is_lost(tokenizer, seed):
    rng = np.random.default_rng(seed)
    names = tuple(f"{rng.choice(NAMES)} {index}" for index in range(rng.integers(30, 200)))
    alone = [tokenizer.encode(name, add_special_tokens=False).ids for name in names]
    prompts = build_prompts(tokenizer, names, 64)

    pairs = zip(prompts.text.token_ids, prompts.spans, strict=True)
    assert [ids[span].tolist() for ids, spans in pairs for span in spans if span.any()] == alone
    count, tokens = prompts.text.token_ids.shape
    assert tokens <= 64 and (prompts.padding_bias == 0).sum() == 2 * count + sum(
        len(ids) + 1 for ids in alone
    )
    assert len(build_prompts(tokenizer, names, tokens - 1).spans) > count


def test_case_and_outer_spaces_do_not_reach_the_model(tokenizer):
    typed, plain = ((" Red Block", "ORANGE block "), ("red block", "orange block"))
    jax.tree.map(
        np.testing.assert_array_equal, *(build_prompt(tokenizer, x, 256) for x in (typed, plain))
    )


def test_names_that_share_words_keep_their_own_tokens(tokenizer):
    names = ("parking sign", "parking entrance sign", "container", "containernumber", "van")
    prompt = build_prompt(tokenizer, names, 256)
    spelled = [tokenizer.decode(prompt.text.token_ids[span].tolist()) for span in prompt.spans]
    assert tuple(spelled) == names
    assert prompt.text.token_ids[-2] == tokenizer.token_to_id(".")


def test_a_name_without_tokens_is_refused(tokenizer):
    with pytest.raises(InputError, match="no characters"):
        build_prompt(tokenizer, ("car", "\N{ZERO WIDTH SPACE}"), 256)

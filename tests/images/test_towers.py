"""Each family reads images as transformers does."""

import numpy as np
import pytest

from firstword import LLM, SamplingParams
from support import vision
from support.logits import drawn_logits, log_softmax, mean_kl
from support.vision import noise, user

CHAT = [
    user("see", noise(150, 61), "and the", noise(45, 83, seed=1), "then"),
    {"role": "assistant", "content": "yes"},
    user(noise(20, 20, seed=2), "again"),
]


def answer_and_logits(llm, messages, max_tokens, **settings):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, seed=0, **settings)
    with drawn_logits() as seen:
        result = llm.chat(messages, params)
    return result, np.array([np.frombuffer(row, np.float32) for row in seen[0, 0]])


@pytest.mark.parametrize("family", [*vision.FAMILIES, *vision.RELATIVES])
def test_a_tiny_model_matches_transformers(family, seeing, monkeypatch):
    folder = seeing(family)
    inputs = vision.their_inputs(family, folder, CHAT)
    with LLM(folder, weights="full") as llm:
        result, ours = answer_and_logits(llm, CHAT, 6, ignore_eos=True)
    ids = inputs["input_ids"][0].tolist()
    assert result.prompt_token_ids == ids
    theirs = vision.their_logits(vision.their_model(folder), inputs, result.token_ids[:-1])
    assert mean_kl(theirs[len(ids) - 1 :], ours) < 1e-4

    # What differs is our KV in f16. Without that rounding every row agrees, an image's too.
    monkeypatch.setattr("firstword.graph.ops.attention._as_half", lambda x: x)
    with LLM(folder, weights="full", backend="reference") as llm:
        scored = llm.chat(CHAT, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs
    expected = log_softmax(theirs)[np.arange(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose([x.logprob for x in scored[1:]], expected, atol=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_vl"])
def test_images_of_any_shape_get_the_processors_tokens(family, seeing):
    sizes = [(1, 1), (3, 200), (199, 2), (33, 32), (64, 64), (97, 31), (500, 700), (701, 41)]
    with LLM(seeing(family)) as llm:
        for size in sizes:
            chat = [user(noise(*size))]
            ids = vision.their_inputs(family, seeing(family), chat)["input_ids"][0].tolist()
            assert llm.chat(chat, SamplingParams(max_tokens=0)).prompt_token_ids == ids, size


WIDE, TALL = vision.draw("HELLO", (900, 200)), vision.draw("EXIT", (370, 800), "blue")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "image_tokens", "longest_edge"),
    [
        (user(WIDE, "What does it say?"), None, 2048),
        (user("Compare", TALL, "with", WIDE, "briefly."), 192, 1024),
    ],
    ids=["one", "two"],
)
def test_smolvlm_gives_the_prompt_and_the_answer_of_transformers(
    message, image_tokens, longest_edge
):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(vision.SMOLVLM)
    processor.image_processor.size.longest_edge = longest_edge
    settings = {"add_generation_prompt": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([message], tokenize=True, **settings)
    with LLM(vision.SMOLVLM, weights="full", image_tokens=image_tokens) as llm:
        result, ours = answer_and_logits(llm, [message], 12)
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    model = vision.their_model(vision.SMOLVLM)
    theirs = vision.their_logits(model, inputs, result.token_ids[:-1])[-len(ours) :]
    assert result.token_ids == theirs.argmax(axis=1).tolist()
    assert mean_kl(theirs, ours) < 1e-3


@pytest.mark.slow
def test_smolvlm_reads_a_drawn_word_with_the_default_weights():
    chat = [user(vision.draw("BANANA"), "What word is written here?", detail="low")]
    with LLM(vision.SMOLVLM) as llm:
        assert "banana" in llm.chat(chat, SamplingParams(temperature=0, max_tokens=20)).text.lower()

"""What crosses between the supervising process and its ranks."""

import json

import numpy as np
import pytest

from firstword import LLM, SamplingParams
from firstword.parallel.mpi_job import MpiJob
from support.checkpoints import save_tiny
from support.logits import assert_same_bits, engine_of, plan_for, random_tokens

pytestmark = pytest.mark.slow

LAYOUTS = pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel"])


@LAYOUTS
def test_ranks_send_tokens_and_not_logits(layout, tmp_path, monkeypatch):
    model, sizes, take = save_tiny("llama", tmp_path, vocab_size=50_000), [], MpiJob._take

    def measuring(self, rank, message):
        if message["kind"] == "result":
            sizes.append(len(json.dumps(message | {"parts": []})) + sum(map(len, message["parts"])))
        take(self, rank, message)

    monkeypatch.setattr(MpiJob, "_take", measuring)
    params = SamplingParams(seed=1, ignore_eos=True, logprobs=5, repetition_penalty=1.2)
    with LLM(model, draft="off") as one, LLM(model, draft="off", **{layout: 2}) as two:
        assert two.generate("the", params)[0].logprobs == one.generate("the", params)[0].logprobs
    assert len(sizes) == 16 and max(sizes) < 400  # a row of logits has 200,000 bytes


@LAYOUTS
def test_ranks_apply_every_edit(layout, tiny_llama):
    """Forced tokens are drafted, and the prompt's log-probabilities take several slices of rows."""
    common = {"seed": 1, "max_tokens": 40, "logprobs": 2, "prompt_logprobs": 1, "n": 2}
    params = [
        SamplingParams(regex="[a-h]{9}hello there[0-9]{4}", repetition_penalty=1.3, **common),
        SamplingParams(logit_bias={2: 100, 9: 4}, min_tokens=7, presence_penalty=1, **common),
    ]
    prompts, answers = [random_tokens(130), random_tokens(3)], []
    for options in ({"draft": "off"}, {layout: 2}):
        with LLM(tiny_llama, **options) as llm:
            results = llm.generate(prompts, params)
        answers.append([(r.logprobs, r.prompt_logprobs, r.finish_reason) for r in results])
    assert answers[0] == answers[1]


@LAYOUTS
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
def test_blocks_copied_to_other_numbers_continue_alike(tiny_of, family, layout):
    """In a pipeline, each of these has a cache group that one stage has no layer of."""
    tokens, old, new = random_tokens(45), [0, 1, 2], [7, 3, 5]
    with LLM(tiny_of(family), kv_memory="256tokens", **{layout: 2}) as llm:
        runner = engine_of(llm).runner

        def logits(start, end, table):
            spans, states = [(tokens[start:end], start, table)], [(table[0], table[0])]
            return np.array(list(runner.outputs(plan_for(runner.groups, spans, states))))

        logits(0, 40, old)
        for group in range(len(runner.groups)):
            data = runner.read_blocks(group, old)
            runner.write_blocks(group, new, data)
            np.testing.assert_array_equal(runner.read_blocks(group, new), data)
            with pytest.raises(ValueError, match="shape"):
                runner.write_blocks(group, new, data[:, 1:])
        assert_same_bits(logits(40, 45, new), expected := logits(40, 45, old))
        assert not np.array_equal(logits(40, 45, [4, 6, 8]), expected)


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"pipeline_parallel": 2}])
def test_a_block_that_does_not_exist_is_refused_and_harms_nothing(tiny_llama, options):
    with LLM(tiny_llama, **options) as llm:
        runner = engine_of(llm).runner
        data = runner.read_blocks(0, [0])
        for block in (-1, runner.groups[0].num_blocks):
            with pytest.raises(ValueError, match="no such block"):
                runner.read_blocks(0, [block])
            with pytest.raises(ValueError, match="no such block"):
                runner.write_blocks(0, [block], data)
        assert llm.generate("a") and runner.restarts == 0

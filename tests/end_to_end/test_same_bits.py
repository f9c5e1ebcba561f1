"""A request gets bit-identical logits however it is chunked, batched, cached or threaded."""

import numpy as np
import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cpu.isa import runnable_isas
from support.checkpoints import FAMILIES, KV_CACHES, SMOL, WEIGHTS, format_cases
from support.logits import (
    FOREIGN_TEXT,
    assert_no_block_is_held,
    assert_same_bits,
    drawn_logits,
    engine_of,
    our_logits,
    plan_for,
    random_tokens,
    run_chunks,
)

pytestmark = pytest.mark.slow

TOKENS = random_tokens(800)  # four attention spans
CASES = [
    *(("llama", WEIGHTS[i % 3], kv_cache) for i, kv_cache in enumerate(KV_CACHES)),
    *format_cases(list(FAMILIES)[1:]),
]


@pytest.fixture(params=CASES, ids="-".join)
def case(request):
    return request.param


@pytest.fixture
def tiny(case, tiny_of):
    return tiny_of(case[0])


@pytest.fixture
def formats(case):
    return {"weights": case[1], "kv_cache": case[2]}


def test_any_chunking(tiny, formats):
    with LLM(tiny, **formats) as llm:
        runner = engine_of(llm).runner
        expected = run_chunks(runner, TOKENS)
        for sizes in [(1,), (2, 3, 5, 7), (17,), (255, 2, 31)]:
            run_chunks(runner, random_tokens(800, seed=1))  # leaves other keys in the blocks
            assert_same_bits(run_chunks(runner, TOKENS, sizes), expected)


def test_the_cache_equals_recomputation(tiny, formats):
    with LLM(tiny, **formats) as llm:
        runner = engine_of(llm).runner
        cached = run_chunks(runner, TOKENS[:70], (1,))
        for length in (1, 16, 17, 70):
            assert_same_bits(run_chunks(runner, TOKENS[:length])[-1], cached[length - 1])


def test_alone_and_in_a_batch(tiny, formats):
    rng = np.random.default_rng(0)
    texts = [random_tokens(length, seed=length) for length in (600, 3, 90, 300)]
    tables = rng.permutation(4 * 40).reshape(4, 40).tolist()
    with LLM(tiny, **formats) as llm:
        runner = engine_of(llm).runner
        alone = [run_chunks(runner, text) for text in texts]
        together = [[] for _ in texts]
        while any(len(rows) < len(text) for rows, text in zip(together, texts, strict=True)):
            spans = {
                i: (text[len(rows) :][: rng.choice([1, 1, 5, 60])], len(rows), tables[i])
                for i, (rows, text) in enumerate(zip(together, texts, strict=True))
                if len(rows) < len(text)
            }
            plan = plan_for(runner.groups, list(spans.values()), states=[(i, i) for i in spans])
            logits = runner.outputs(plan)
            for i, (tokens, _, _) in spans.items():
                together[i] += [next(logits).copy() for _ in tokens]
    for rows, expected in zip(together, alone, strict=True):
        assert_same_bits(np.array(rows), expected)


def test_any_thread_count(tiny, formats, tmp_path):
    one, two, five = (
        our_logits(
            tiny, TOKENS, (130, 1, 1, 4), threads=count, cache_dir=tmp_path / str(count), **formats
        )
        for count in (1, 2, 5)
    )
    assert_same_bits(two, one)
    assert_same_bits(five, one)


def test_any_instruction_set(tiny, formats, monkeypatch, tmp_path):
    """Each instruction set packs and calibrates the weights for itself."""
    logits, text = {}, tmp_path / "calibration"
    text.write_text(FOREIGN_TEXT[:200])  # the scalar path is slow
    options = formats | {"calibration": text}
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        logits[name] = our_logits(
            tiny, TOKENS[:300], (130, 1, 2, 3, 4, 5), cache_dir=tmp_path / name, **options
        )
    for name in logits:
        assert_same_bits(logits[name], logits["scalar"])


@pytest.mark.parametrize("weights", ["full", "q8", "q4"])
def test_a_real_model_with_everything_varied(weights, monkeypatch):
    tokens = random_tokens(20, vocab=49152)
    expected = our_logits(SMOL, tokens, weights=weights, threads=1)
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        assert_same_bits(our_logits(SMOL, tokens, (11, 1), weights=weights, threads=5), expected)


def six_streams(model, batched, **options):
    shared = random_tokens(40)
    prompts = [shared + random_tokens(5 * i, seed=i + 1) for i in range(6)]
    params = [
        SamplingParams(
            seed=i,
            max_tokens=100,
            ignore_eos=True,
            top_p=0.9,
            repetition_penalty=1.1,
            frequency_penalty=0.3,
            logprobs=2,
            prompt_logprobs=i % 3 or None,
        )
        for i in range(6)
    ]
    with LLM(model, **options) as llm, drawn_logits() as logits:
        if batched:
            results = llm.generate(prompts, params)
        else:
            results = [llm.generate(*pair)[0] for pair in zip(prompts, params, strict=True)]
        answers = [(r.token_ids, r.logprobs, r.prompt_logprobs) for r in results]
        return (dict(logits), answers), engine_of(llm)


def test_prefix_hits_preemption_and_tight_steps(tiny, formats):
    expected, engine = six_streams(tiny, batched=False, prefix_cache=False, draft="off", **formats)
    assert engine.counters.cached_tokens == engine.scheduler.num_preemptions == 0

    got, engine = six_streams(tiny, batched=True, **formats)
    assert got == expected
    assert engine.counters.cached_tokens > 0

    got, engine = six_streams(tiny, batched=True, kv_memory="512tokens", draft=tiny, **formats)
    assert got == expected

    for options in ({"prefix_cache": False}, {"tpot_target": 0.001}):
        got, engine = six_streams(tiny, batched=True, kv_memory="256tokens", **options, **formats)
        assert got == expected
        assert engine.scheduler.num_preemptions > 0
        assert_no_block_is_held(engine)

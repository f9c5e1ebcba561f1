"""A chat with images gets the same logits however it is run, and shares only what it may."""

from unittest import mock

import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cpu.isa import runnable_isas
from firstword.scheduling import scheduler
from firstword.worker.tower import TowerRunner
from support.checkpoints import copy_of, edit_json
from support.logits import (
    assert_no_block_is_held,
    drawn_logits,
    engine_of,
    random_tokens,
    wait_for_release,
)
from support.vision import noise, user
from support.waiting import wait_until

FIRST, SECOND = noise(150, 61), noise(45, 83, seed=1)
CHAT = [user("see", FIRST, "and the", SECOND, "then tell me what is on them")]
# Between them, these have tiles, rows that see each other, a grid of positions and a state.
KINDS = "idefics3", "gemma3", "gemma4 open", "qwen3_vl", "qwen3_5"


def params(seed=0, max_tokens=24, **settings):
    return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True, **settings)


def logits_of(llm, chat=CHAT, **settings):
    with drawn_logits() as seen:
        llm.chat(chat, params(**settings))
    assert seen[0, 0]
    return seen[0, 0]


def logits_alone(folder, chat=CHAT, **options):
    with LLM(folder, **{"draft": "off", "prefix_cache": False} | options) as llm:
        return logits_of(llm, chat)


@pytest.fixture
def views():
    """Lists each view that the tower begins to read."""
    seen, encode = [], TowerRunner.encode

    def counting(self, span, pace):
        seen.append(span.digest)
        return encode(self, span, pace)

    with mock.patch.object(TowerRunner, "encode", counting):
        yield seen


@pytest.mark.parametrize("family", KINDS)
def test_in_a_batch_and_in_the_smallest_chunks_and_pieces(family, seeing, monkeypatch):
    expected, text = logits_alone(seeing(family)), random_tokens(30)
    monkeypatch.setattr(scheduler, "_LEAST_TOWER_S", 0)
    others = [text, [user(SECOND, "what")], [user(noise(30, 30, seed=5))]]
    with LLM(seeing(family), tpot_target=0.001) as llm, drawn_logits() as seen:
        llm.generate([text], params(seed=9))
        llm.generate([CHAT, *others], [params(), params(1, 700), params(2), params(3)])
        assert_no_block_is_held(engine_of(llm))
    assert seen[0, 0] == expected
    assert seen[1, 0][0] == seen[9, 0][0]  # the images leave nothing behind in a text's rows


@pytest.mark.parametrize("family", KINDS)
def test_after_preemption(family, seeing):
    chats = [CHAT, [user(SECOND, FIRST, "again")]]
    with LLM(seeing(family), draft="off") as llm, drawn_logits() as expected:
        lengths = [
            len(x.prompt_token_ids) for x in llm.generate(chats, [params(i, 90) for i in (0, 1)])
        ]
    options = {"prefix_cache": False, "draft": "off"}
    with LLM(seeing(family), **options) as llm, drawn_logits() as seen:
        engine, step = engine_of(llm), engine_of(llm).step

        def preempting(meanwhile):
            if engine.counters.steps % 40 == 39 and engine.scheduler.running:
                engine.counters.steps += 1
                engine.scheduler._preempt(engine.scheduler.running[-1])
            step(meanwhile)

        engine.step = preempting
        llm.generate(chats, [params(i, 90) for i in (0, 1)])
        assert engine.scheduler.num_preemptions >= 2
        assert engine.counters.computed_tokens > sum(lengths) + 2 * 90 + min(lengths)
    assert seen == expected


@pytest.mark.parametrize("family", KINDS)
def test_later_questions_run_neither_the_tower_nor_the_images_rows_again(family, seeing, views):
    later = [*CHAT, {"role": "assistant", "content": "red"}, user("why")]
    other = [user("see", FIRST, "and the", SECOND, "how many")]
    expected = [logits_alone(seeing(family), chat) for chat in (CHAT, later, other)]
    with LLM(seeing(family)) as llm:
        length = len(llm.chat(CHAT, params()).prompt_token_ids)
        views.clear()
        counters, found = engine_of(llm).counters, []
        for chat in CHAT, later, other:
            before = counters.cached_tokens
            found.append(logits_of(llm, chat))
            assert counters.cached_tokens - before >= length - 64
    assert found == expected and not views


def test_two_images_never_share_kv_and_two_salts_no_vectors(seeing, views):
    changed = FIRST.copy()
    changed.putpixel((70, 30), (255, 0, 255))
    chats = [[user(image, "then tell me what is on it")] for image in (FIRST, changed)]
    expected = logits_alone(seeing("gemma3"), chats[1])
    with LLM(seeing("gemma3")) as llm:
        assert logits_of(llm, chats[0]) != expected
        assert logits_of(llm, chats[1]) == expected
        assert engine_of(llm).counters.cached_tokens == 0
        views.clear()
        assert logits_of(llm, chats[1], cache_salt="another team") == expected
    assert len(views) == 1


def test_the_choices_of_a_request_read_its_image_once(seeing, views):
    with LLM(seeing("gemma4"), prefix_cache=False) as llm:
        assert len(llm.generate([[user(FIRST)]], params(n=3))) == 3
    assert len(views) == 1


def test_the_disk_cache_tells_images_and_their_sizes_apart(seeing, views, tmp_path):
    folder, options = seeing("qwen3_vl"), {"disk_cache": "64MiB", "cache_dir": tmp_path}
    chats = [[user(image, "then tell me what is on it")] for image in (FIRST, noise(150, 61, 7))]
    expected = [logits_alone(folder, chat) for chat in chats]
    with LLM(folder, **options) as llm:
        logits_of(llm, chats[0])
    views.clear()
    with LLM(folder, **options) as llm:
        assert [logits_of(llm, chat) for chat in chats] == expected
    assert len(views) == 1


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl"])
def test_any_threads_and_instruction_set(family, seeing, monkeypatch):
    expected = logits_alone(seeing(family), threads=1)
    for name in runnable_isas():
        monkeypatch.setenv("FIRSTWORD_ISA", name)
        assert logits_alone(seeing(family), threads=3) == expected


def test_a_tower_changes_no_bit_of_a_text(seeing, tmp_path):
    for family in "gemma3", "qwen3_vl":
        blind = copy_of(seeing(family), tmp_path / family)
        edit_json(blind / "config.json", drop=["vision_config"])
        chat = [user("the " * 400)]
        assert logits_alone(seeing(family), chat) == logits_alone(blind, chat)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_vl", {"pipeline_parallel": 2}),
        ("gemma3", {"tensor_parallel": 2}),
        ("gemma3", {"pipeline_parallel": 2}),
        ("qwen3_5", {"prefill_replicas": 1}),
    ],
    ids=str,
)
def test_on_several_ranks(family, options, seeing):
    expected = logits_alone(seeing(family))
    with LLM(seeing(family), threads=1, **options) as llm:
        assert logits_of(llm) == expected


def test_an_image_whose_rows_see_each_other_gets_past_a_step_full_of_answers(seeing):
    with LLM(seeing("gemma3"), draft="off") as llm:
        engine = engine_of(llm)
        crowd = llm._service.submit(llm._service.prepare([[5, 6]] * 312, params(1, 1000)))
        wait_until(lambda: len(engine.scheduler.running) > engine.runner.step_rows - 64)
        llm.chat(CHAT, params(max_tokens=1))
        assert len(engine.scheduler.running) > engine.runner.step_rows - 64
        crowd.close()
        wait_for_release(engine)


def test_others_decode_between_the_pieces_of_a_tower_and_an_abort_frees_it(seeing, monkeypatch):
    monkeypatch.setattr(scheduler, "_LEAST_TOWER_S", 0)
    with LLM(seeing("gemma4"), tpot_target=0.001, draft="off") as llm:
        engine, service = engine_of(llm), llm._service
        requests = service.prepare([[user(FIRST)], [5, 6]], [params(), params(1, 1000)])
        steps, run_a_piece = [], engine._tower.run_a_piece

        def watching(*arguments):
            run_a_piece(*arguments)
            if engine._tower.is_reading and service._vision.load()._turn.locked():
                steps.append(engine.counters.generated_tokens)
                if len(steps) == 30:
                    engine.abort(next(j for j in engine.jobs.values() if j.sequence.images))

        engine._tower.run_a_piece = watching
        with service.submit(requests):
            wait_until(lambda: engine.counters.aborted and not engine._tower.is_reading)
        wait_for_release(engine)
        assert steps == list(range(steps[0], steps[0] + 30))
        assert logits_of(llm) == logits_alone(seeing("gemma4"))


def test_a_chats_second_image_waits_only_for_those_that_asked_before_it(seeing, views):
    with LLM(seeing("gemma3"), draft="off") as llm:
        service, engine = llm._service, engine_of(llm)
        [chat] = service.prepare([CHAT], params(max_tokens=1))
        others = [[user(noise(20, 20, seed))] for seed in range(10, 30)]
        requests = service.prepare(others, params(max_tokens=1))
        submitted, run_a_piece = [], engine._tower.run_a_piece

        def with_a_newcomer(*arguments):
            if requests and len(submitted) < len(views) + 2:
                submitted.append(service.submit([requests.pop()]))
            run_a_piece(*arguments)

        engine._tower.run_a_piece = with_a_newcomer
        service.submit([chat]).results()
        assert views.index(chat.images[1].digest) < 8

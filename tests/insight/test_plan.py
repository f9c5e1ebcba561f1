"""`firstword plan` against well-known figures, and against what the engine allocates."""

import json
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from firstword import LLM, OptionError
from firstword.cli import app
from firstword.config import EngineOptions
from firstword.devices.cpu import runner as cpu_runner
from firstword.devices.cpu.memory import by_layer
from firstword.devices.cpu.stages import STEP_ROWS
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.products import Linear
from firstword.graph.rewrites.narrowing import first_narrow_call
from firstword.insight import estimate
from firstword.insight.limits import Limits
from firstword.insight.plan import latency_seconds
from firstword.insight.shapes import read_shape
from firstword.insight.speed import Work
from firstword.scheduling.cost import StepSize
from firstword.worker.work import StepWork
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.gguf_files import convert

pytestmark = pytest.mark.slow

MIB, GIB = 1 << 20, 1 << 30


def plan(model, *flags, hardware=("--hardware", "h100")):
    arguments = ["plan", str(model), "--json", *hardware, *map(str, flags)]
    return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)


def test_the_well_known_sizes_of_llama_models():
    one = plan("llama-3.1-8b", "--weights", "f16", "--context", 4096)
    assert (one["kv_bytes_per_token"], one["kv_bytes_total"]) == (131_072, 512 * MIB)
    assert one["parameters"] == pytest.approx(8.03e9, rel=1e-3)
    assert one["weight_bytes"] == pytest.approx(2 * one["parameters"], rel=1e-3)
    many = plan("llama-3.1-8b", "--weights", "f16", "--context", 4096, "--users", 32)
    assert (many["kv_bytes_total"], many["kv_bytes_total_without_grouping"]) == (16 * GIB, 64 * GIB)
    assert many["users_that_fit"] == (80e9 - many["weight_bytes"]) // (512 * MIB)
    old = plan("llama-2-7b", "--weights", "f16")
    assert old["kv_bytes_per_token"] == MIB // 2
    assert old["decode_tokens_per_s_limit"] == pytest.approx(3350e9 / 13.21e9, rel=1e-3)


def test_the_formulas_for_a_step_and_for_latency():
    one_token = StepSize(steps=1, rows=1, logit_rows=1)
    step_s, bound = Limits(3350e9, 1e15, 1e15).least_seconds(StepWork(14 * 10**9), one_token)
    assert (round(step_s * 1000, 1), round(1 / step_s, -1), bound) == (4.2, 240, "bandwidth")
    assert latency_seconds(0.4, 0.020, 200) == pytest.approx(4.38)


def test_a_long_prompt_keeps_the_usual_answer():
    planned = plan("llama-3.1-8b", "--prompt-tokens", 50_000)
    assert (planned["output_tokens"], planned["context"]) == (128, 50_128)


def test_what_binds():
    def bound(*flags):
        return plan("llama-3.1-8b", "--weights", "f16", *flags)["bound"]

    assert bound() == "bandwidth" and bound("--users", 200) == bound("--memory", "8GB") == "memory"
    assert bound("--users", 64, "--flops", 10) == "compute"
    given = plan("llama-2-7b", hardware=("--bandwidth", "3.35TB/s", "--flops", "1e15"))
    assert given["decode_tokens_per_s_limit"] == plan("llama-2-7b")["decode_tokens_per_s_limit"]


def test_the_parallel_flags():
    one, tensor, pipeline, replicas = (
        plan("llama-3.1-8b", "--users", 64, *flags, hardware=("--hardware", "epyc-9654"))
        for flags in (
            (),
            *((f"--{name}", 2) for name in ("tensor-parallel", "pipeline-parallel", "replicas")),
        )
    )
    assert one["tpot_s"] / 2 < tensor["tpot_s"] < 0.6 * one["tpot_s"]
    assert pipeline["decode_tokens_per_s_limit"] == one["decode_tokens_per_s_limit"]
    assert one["ttft_s"] * 5 / 8 == pytest.approx(pipeline["ttft_s"], rel=0.02)  # four chunks
    assert tensor["users_that_fit"] == pipeline["users_that_fit"] > replicas["users_that_fit"]
    assert replicas["users_that_fit"] == 2 * one["users_that_fit"]
    with pytest.raises(OptionError, match="heads"):
        plan("llama-3.1-8b", "--tensor-parallel", 64)


def assert_as_allocated(model, weights, kv_cache, planned_from=None):
    flags = "--weights", weights, "--kv-cache", kv_cache, "--context", 64
    planned = plan(planned_from or model, *flags)
    with (
        mock.patch.object(cpu_runner, "by_layer", wraps=by_layer) as pools,
        LLM(model, weights=weights, kv_cache=kv_cache, kv_memory="64tokens") as llm,
    ):
        assert planned["weight_bytes"] == llm._service.setup.weight_bytes
    assert planned["kv_bytes_total"] == sum(
        blocks[0].nbytes if cache.kind == "state" else blocks.nbytes  # a user needs one state
        for pool in pools.call_args_list
        for cache, blocks in by_layer(*pool.args).items()
    )


@pytest.mark.parametrize(("weights", "kv_cache"), [("full", "f16"), ("q4", "q8/turbo3")])
def test_its_bytes_are_those_that_the_engine_allocates(tiny, weights, kv_cache):
    assert_as_allocated(tiny, weights, kv_cache, planned_from=tiny / "config.json")


def test_its_bytes_are_those_allocated_for_a_hub_model_and_a_gguf_file(tiny_llama, tmp_path):
    assert_as_allocated(SMOL, "auto", "f16")
    assert_as_allocated(convert(tiny_llama, tmp_path / "m.gguf"), "auto", "q8")


def test_it_knows_windows_experts_and_states(tiny_of):
    short, long = (plan(tiny_of("mistral"), "--context", n) for n in (200, 1000))
    assert short["kv_bytes_total"] == long["kv_bytes_total"] and long["window_tokens"] == 70
    few, many = (plan(tiny_of("mixtral"), "--users", n, "--prompt-tokens", 1) for n in (1, 50))
    assert few["active_parameters"] < few["parameters"] / 1.5
    assert few["decode_tokens_per_s_limit"] > 1.5 * 3350e9 / few["weight_bytes"]
    assert many["tpot_s"] > 1.5 * few["tpot_s"]
    assert plan(tiny_of("qwen3_5_text"))["state_bytes_per_user"] > 0


LIMITS = Limits(20e9, 100e9, 50e9)


def estimator_for(model, weights="q8", kv_cache="f16"):
    options = EngineOptions(kv_cache=kv_cache, threads=1)
    shape = read_shape(str(model), options, weights)
    return shape, estimate.SpeedEstimator(shape, LIMITS, options)


@pytest.mark.parametrize(("weights", "kv_cache"), [("full", "f16"), ("q4", "q8/turbo3")])
def test_every_family_has_a_stand_in_that_computes_finite_logits(
    tiny, weights, kv_cache, monkeypatch
):
    """Infinities would time differently on some CPUs."""
    timed, logits = estimate._time, []

    def watched(runner, model, step):
        [step_plan] = step.plans(runner, model.model.vocab_size)
        logits.extend(row.copy() for row in runner.outputs(step_plan))
        return timed(runner, model, step)

    monkeypatch.setattr(estimate, "_time", watched)
    monkeypatch.setattr(estimate, "_TIMING_S", 0)
    _, estimator = estimator_for(tiny, weights, kv_cache)
    for work in (Work(False, 300), Work(True, 1, 300, 50)):
        assert estimator.seconds(work, STEP_ROWS) > 0
    assert logits and all(np.isfinite(row).all() and row.any() for row in logits)


def test_an_estimate_scales_the_times_of_the_stand_in(monkeypatch):
    """Here its products take twice their limit, and attention three times."""
    sizes = []

    def timed(runner, model, step):
        sizes.append(model.weight_bytes + step.kv_tokens * model.work.kv_bytes)
        matmul_s = model.work.dense_bytes / 20e9
        attention_s = (step.depth + 1) * model.work.kv_bytes / 20e9
        return {estimate._THE_REST: 0, Linear: 2 * matmul_s, Attention: 3 * attention_s}

    monkeypatch.setattr(estimate, "_time", timed)
    monkeypatch.setattr(estimate, "_MOST_BYTES", 200 << 20)
    shape, estimator = estimator_for("llama-2-7b")
    deep = Work(True, 1, 1, 99_999)
    expected = (2 * shape.work.dense_bytes + 3 * 100_000 * MIB // 2) / 20e9
    assert estimator.seconds(deep, STEP_ROWS) == pytest.approx(expected)
    twice = Limits(40e9, 200e9, 100e9)
    assert estimator.seconds(deep, STEP_ROWS, twice) == pytest.approx(expected / 2)
    assert max(sizes) <= 200 << 20


def test_the_command_measures_this_machine_and_explains_mistakes():
    printed = firstword("plan", SMOL, "--users", 4).stdout
    assert "TTFT, about" in printed and "binds" in printed and "grouped-query" in printed
    for flags, word in [
        (["--hardware", "abacus"], "h100"),
        (["--bandwidth", "fast"], "--bandwidth"),
        (["--memory", "0"], "--memory"),
        (["--context", 100, "--prompt-tokens", 100], "do not fit"),
    ]:
        assert_short_error(firstword("plan", "llama-2-7b", *flags), word)


def test_the_size_of_the_pool_limits_the_users():
    """A user of this model holds 512 MiB of KV in 4,096 tokens."""
    for size, users in [("1GiB", 2), ("13000tokens", 3)]:
        found = plan("llama-3.1-8b", "--kv-memory", size, "--users", 4)
        assert (found["users_that_fit"], found["bound"]) == (users, "memory")


def test_the_stand_in_computes_every_row_that_its_work_counts(tiny_llama):
    options = EngineOptions()
    shape = read_shape(str(tiny_llama), options, "q8")
    stand_in = estimate._stand_in(shape, 1)
    for graph in (stand_in.graph, estimate._RandomWeights(stand_in, 64).graph):
        assert first_narrow_call(graph) is None
    assert shape.work.narrow_row_numbers > 0 == stand_in.work.narrow_row_numbers

"""What --device changes above the device: memory, ranks and messages. The GPUs are emulated."""

import gc
import subprocess
import sys

import pytest

from firstword import LLM, ModelError, OptionError, SamplingParams
from firstword.config import EngineOptions
from firstword.step import CacheGroup
from firstword.worker.gpus import with_own_gpu
from firstword.worker.memory import size_groups
from support.gpus import emulated, free_gpu_bytes

PROMPT = list(range(3, 43))
PARAMS = SamplingParams(max_tokens=3, temperature=1, seed=1, logprobs=2, ignore_eos=True)


def answer(llm):
    return llm.generate([PROMPT], PARAMS)[0]


def pool_bytes(llm):
    return sum(group.nbytes for group in llm._service.setup.groups)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with LLM(tiny_llama) as llm:
        return answer(llm).logprobs


@pytest.mark.parametrize(("text", "index"), [("cpu", None), ("cuda", 0), ("cuda:3", 3)])
def test_the_option_comes_from_a_variable_too_and_reaches_ranks(text, index, monkeypatch):
    monkeypatch.setenv("FIRSTWORD_DEVICE", text)
    options = EngineOptions.resolve({})
    monkeypatch.delenv("FIRSTWORD_DEVICE")
    assert EngineOptions.resolve(options.spelled()).gpu_index == index


@pytest.mark.parametrize("text", ["gpu", "cuda:", "cuda:-1", "cuda:0,1", "cpu:0"])
def test_an_unknown_device_is_refused(text):
    with pytest.raises(OptionError, match="device must be cpu, cuda"):
        EngineOptions.resolve({"device": text})


def test_the_reference_backend_is_refused_on_a_gpu():
    with pytest.raises(OptionError, match="Leave out --backend"):
        EngineOptions.resolve({"device": "cuda", "backend": "reference"})


@pytest.mark.slow
def test_only_a_gpu_needs_the_extra(tiny_llama):
    program = """if True:
        import sys
        sys.modules["cuda"] = None
        from firstword import LLM
        LLM(sys.argv[1]).generate([[3, 4]])
        print([name for name in sys.modules if "cuda" in name])
        LLM(sys.argv[1], device="cuda")
    """
    command = [sys.executable, "-c", program, tiny_llama]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "['cuda']\n"
    assert "OptionError" in done.stderr and "pip install '.[cuda]'" in done.stderr


@pytest.mark.slow
def test_the_pool_is_taken_at_once_and_closing_gives_it_back(tiny_llama, expected):
    with emulated(memory_bytes=320 << 20):
        before = free_gpu_bytes()
        gc.disable()  # freeing must not wait for the collector
        try:
            with LLM(tiny_llama, device="cuda", draft=tiny_llama, draft_weights="q8") as llm:
                assert 32 << 20 < pool_bytes(llm) < before - free_gpu_bytes() < 128 << 20
                assert answer(llm).logprobs == expected
            assert free_gpu_bytes() == before
        finally:
            gc.enable()


@pytest.mark.slow
def test_a_small_model_leaves_most_of_a_gpu_to_others(tiny_llama):
    with emulated(), LLM(tiny_llama, device="cuda", kv_cache="q8") as llm:
        assert pool_bytes(llm) // llm._service.setup.groups[0].block_bytes == (1 << 20) // 16


def test_a_pool_of_a_given_size_leaves_the_driver_some_memory():
    groups = [CacheGroup("full", block_bytes=1 << 20)]
    sizes = {"model_context": 64, "step_rows": 64}
    options = EngineOptions.resolve({"device": "cuda", "kv_memory": "900MiB"})
    with pytest.raises(OptionError, match=r"the weights leave 832\.0 MiB"):
        size_groups(groups, options, model="m", left=1 << 30, **sizes)


@pytest.mark.slow
def test_what_does_not_fit_names_the_gpu(tiny_llama):
    with emulated(gpus=2, memory_bytes=100 << 20), pytest.raises(ModelError, match="on cuda:1"):
        LLM(tiny_llama, device="cuda:1")
    with emulated(memory_bytes=256 << 20), pytest.raises(OptionError, match="kv-memory asks"):
        LLM(tiny_llama, device="cuda", kv_memory="300MiB")


@pytest.mark.slow
@pytest.mark.parametrize(("writer", "reader"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_disk_cache_serves_the_other_device(tiny_llama, expected, tmp_path, writer, reader):
    options = {"cache_dir": tmp_path, "disk_cache": "10MiB", "kv_memory": "256tokens"}
    with emulated():
        for device in (writer, reader):
            with LLM(tiny_llama, device=device, **options) as llm:
                result = answer(llm)
    assert result.cached_tokens == 32 and result.logprobs == expected


def test_ranks_take_gpus_in_order_from_the_one_named():
    options = EngineOptions(device="cuda:1")
    with emulated(gpus=3):
        assert [with_own_gpu(options, i, 2).device for i in range(2)] == ["cuda:1", "cuda:2"]
        with pytest.raises(OptionError, match="up to cuda:3, but its last is cuda:2"):
            with_own_gpu(options, 0, 3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel", "prefill_replicas"])
def test_each_rank_has_all_the_memory_of_its_gpu(tiny_llama, layout):
    """Half of one of these GPUs would be too small for a rank."""
    prompt, ranks = list(range(3, 93)), {layout: 1 if layout == "prefill_replicas" else 2}
    with LLM(tiny_llama) as llm:
        [alone] = llm.generate([prompt], PARAMS)
    with emulated(gpus=2, memory_bytes=256 << 20), LLM(tiny_llama, device="cuda", **ranks) as llm:
        assert llm.generate([prompt], PARAMS)[0].logprobs == alone.logprobs
        moved_bytes = llm._service.stats().totals["kv_transfer_bytes"]
        assert bool(moved_bytes) == (layout == "prefill_replicas")

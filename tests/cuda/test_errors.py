"""What can go wrong with a GPU gets a message that names the cause and a remedy."""

import shutil

import emulator
import pytest

from firstword import LLM, EngineError, ModelError, OptionError, SamplingParams
from firstword.devices.cpu.isa import choose_isa
from firstword.devices.cuda import compiler, driver
from firstword.devices.cuda.device import CudaDevice
from firstword.devices.cuda.launches import STOP_CLOCK
from firstword.devices.cuda.library import KernelLibrary
from firstword.errors import UnavailableError
from firstword.worker import gpus
from support.commands import assert_short_error, firstword
from support.logits import assert_same_bits, run_chunks
from support.programs import cpu, family_graph, random_weights, sized_groups
from support.serving import serving


def open_gpu(folder, index=0):
    return CudaDevice(index, cpu(choose_isa(), threads=1), folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"driver_version": None}, "driver is not installed. Use --device cpu"),
        ({"driver_version": 12080}, "supports CUDA 12. Update it to CUDA 13"),
        ({"gpus": 0}, "No NVIDIA GPU is visible. Check CUDA_VISIBLE_DEVICES"),
        ({"capability": (7, 5)}, "compute capability 7.5, but firstword needs 8.0 or newer"),
    ],
)
def test_a_machine_without_a_usable_gpu(settings, message, tmp_path):
    with emulator.emulated(**settings), pytest.raises(OptionError, match=message):
        open_gpu(tmp_path)


def test_a_gpu_past_the_last(tmp_path):
    with emulator.emulated(gpus=2):
        assert open_gpu(tmp_path, 1).name == "Emulated GPU (cuda:1)"
        with pytest.raises(OptionError, match=r"no cuda:2\. The last GPU is cuda:1"):
            open_gpu(tmp_path, 2)


def test_a_damaged_cubin_is_compiled_again(some_gpu, tmp_path):
    gpu = driver.Gpu(0)
    KernelLibrary(gpu, tmp_path).load([STOP_CLOCK])
    [file] = tmp_path.glob("*.cubin")
    whole = file.read_bytes()
    for damaged in (whole[:-1], b"", whole[:20] + b"?" + whole[21:]):
        file.write_bytes(damaged)
        KernelLibrary(gpu, tmp_path).load([STOP_CLOCK])
        assert file.read_bytes() == whole


@pytest.mark.slow
@pytest.mark.skipif(emulator.has_real_gpu(), reason="needs a machine without a GPU")
def test_the_real_bindings_find_no_gpu(tiny_llama):
    done = firstword("run", tiny_llama, "the", "--device", "cuda")
    assert_short_error(done, "NVIDIA", "Use --device cpu")


@pytest.mark.slow
def test_a_model_that_does_not_fit(tiny_llama):
    with emulator.emulated(memory_bytes=20 << 20), pytest.raises(ModelError) as refusal:
        LLM(tiny_llama, device="cuda")
    assert "of memory on cuda:0" in str(refusal.value) and "smaller model" in str(refusal.value)


@pytest.mark.slow
def test_memory_that_runs_out_while_loading_is_given_back(tmp_path):
    graph = family_graph("llama")
    with emulator.emulated(memory_bytes=200 << 20):
        gpu, weights = open_gpu(tmp_path), random_weights(choose_isa(), graph)
        with pytest.raises(EngineError, match=r"out of memory.*lower --kv-memory"):
            gpu.compile(graph, weights, sized_groups(graph, blocks=100_000))
        assert gpu.free_bytes() == 200 << 20


@pytest.mark.slow
def test_a_driver_error_in_a_step_fails_requests_and_the_health_check(tiny_llama):
    with (
        emulator.emulated() as machine,
        serving(tiny_llama, device="cuda", kv_memory="64tokens") as server,
    ):
        request = {"prompt": "the", "max_tokens": 2}
        assert server.fetch("/v1/completions", request).status == 200
        machine.break_down("ECC_UNCORRECTABLE")
        for reply in (server.fetch("/v1/completions", request) for _ in range(2)):
            assert reply.status == 503
            assert "ECC_UNCORRECTABLE" in reply.text and "nvidia-smi" in reply.text
        assert server.fetch("/health").status == 503


@pytest.mark.slow
def test_a_model_on_the_cpu_outlives_a_failed_gpu(tiny_llama):
    params = SamplingParams(seed=1, max_tokens=2)
    with emulator.emulated() as machine, LLM(tiny_llama) as on_cpu:
        with LLM(tiny_llama, device="cuda", kv_memory="64tokens") as on_gpu:
            [expected] = on_gpu.generate("the", params)
            machine.break_down()
            with pytest.raises(UnavailableError, match="start firstword again"):
                on_gpu.generate("the", params)
        assert on_cpu.generate("the", params)[0].token_ids == expected.token_ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filename", "right", "wrong"),
    [
        ("simd/lanes.h", "fmaf(a, b, c)", "a * b + c"),
        (
            "product.cu",
            "store(out + column, both);",
            "both.at[1] *= kRows < 32 ? 1 : 1.000001f; store(out + column, both);",
        ),
    ],
    ids=["in every multiply-add", "in a tile that only long steps take"],
)
def test_a_gpu_that_rounds_differently_is_refused(tmp_path, monkeypatch, filename, right, wrong):
    sources = shutil.copytree(compiler.SOURCES, tmp_path / "kernels")
    text = (sources / filename).read_text()
    assert right in text
    (sources / filename).write_text(text.replace(right, wrong))
    monkeypatch.setattr(compiler, "SOURCES", sources)
    graph = family_graph("llama")
    weights = random_weights(choose_isa(), graph, "q8")
    with emulator.emulated(), pytest.raises(OptionError, match="other results than the CPU"):
        open_gpu(tmp_path).compile(graph, weights, sized_groups(graph))


@pytest.mark.slow
def test_a_step_runs_although_its_capture_is_broken(tmp_path, monkeypatch):
    graph = family_graph("llama")
    weights, groups = random_weights(choose_isa(), graph, "q8"), sized_groups(graph)
    with emulator.emulated() as machine:
        end_capture = machine.cuStreamEndCapture

        def invalidated(stream):
            machine.cuGraphDestroy(end_capture(stream))
            raise emulator.machine.DriverError("STREAM_CAPTURE_INVALIDATED", "the GPU was awaited")

        runner = open_gpu(tmp_path)._runner(graph, weights, groups)
        with monkeypatch.context() as patch:
            patch.setattr(machine, "cuStreamEndCapture", invalidated)
            uncaptured = run_chunks(runner, [5, 6, 7])
        assert_same_bits(uncaptured, run_chunks(runner, [5, 6, 7]))


def test_a_missing_compiler_names_the_extra(tmp_path, monkeypatch):
    def not_found():
        raise RuntimeError("libnvrtc.so.13 cannot be opened")

    real_version = compiler.compiler_version
    with emulator.emulated(), monkeypatch.context() as patch:
        patch.setattr(compiler, "compiler_version", real_version)
        patch.setattr(compiler.nvrtc, "nvrtcVersion", not_found)
        with pytest.raises(OptionError, match=r"NVRTC was not found.*\[cuda\]"):
            gpus.open_gpu(0, cpu(choose_isa(), threads=1), tmp_path)


def test_a_forked_process_is_told_to_spawn(tmp_path):
    with emulator.emulated():
        open_gpu(tmp_path).gpu.process += 1
        with pytest.raises(OptionError, match="spawn"):
            open_gpu(tmp_path)


def test_the_threads_current_gpu_is_left_alone(tmp_path):
    with emulator.emulated():
        open_gpu(tmp_path).free_bytes()
        assert emulator.machine.current.stack == [None]

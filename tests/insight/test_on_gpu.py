"""The commands that measure and explain, on an emulated GPU."""

import json
from unittest import mock

import pytest
from typer.testing import CliRunner

from firstword.cli import app
from firstword.devices.cuda.device import CudaDevice
from firstword.devices.cuda.runner import CudaRunner
from support.gpus import emulated

pytestmark = pytest.mark.slow
BANDWIDTH = 1234e9
ON_GPU = "--device", "cuda", "--kv-memory", "512tokens"


@pytest.fixture(autouse=True)
def _gpu():
    with emulated(), mock.patch.object(CudaDevice, "bandwidth", return_value=BANDWIDTH):
        yield


def output(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def report(*arguments):
    return json.loads(output(*arguments, "--json"))


def test_bench_has_the_limits_of_the_gpu_and_downloads_no_logits(tiny_llama):
    sizes = "--prompt-tokens 20 --output-tokens 2 --users 2 --depth 0 --repeats 1 --profile"
    with (
        mock.patch.object(CudaDevice, "_check"),  # the self-check at the start does compare logits
        mock.patch.object(CudaRunner, "outputs", side_effect=AssertionError),
    ):
        found = report("bench", tiny_llama, *ON_GPU, *sizes.split())
        text = output("bench", tiny_llama, *ON_GPU, *sizes.split())
    assert found["gpu"] == "Emulated GPU" and found["bandwidth_bytes_per_s"] == BANDWIDTH
    assert found["int8_multiply_adds_per_s"] == 32 * found["float_multiply_adds_per_s"]
    assert all(row["seconds_by_operation"]["sampling"] > 0 for row in found["results"])
    assert text.startswith("Emulated GPU: 1234.0 GB/s") and "on the GPU, weights" in text


def test_eval_gives_the_figures_of_the_cpu(tiny_llama, tmp_path):
    (text := tmp_path / "text").write_text("A short text, of which every token is scored.")
    command = "eval", tiny_llama, "--text", text, "--window", 16
    assert report(*command, "--device", "cuda") == report(*command)


def test_explain_shows_what_the_cpu_shows_beside_the_limits_of_the_gpu(tiny_llama):
    command = "explain", tiny_llama, "Hello there", "--raw", "--max-tokens", 3, "--seed", 1
    ours, cpu = report(*command, *ON_GPU), report(*command)
    assert ours["limits"]["bandwidth_bytes_per_s"] == BANDWIDTH
    assert all(ours[key] == cpu[key] for key in ("token_ids", "draws", "head", "heat"))
    assert all(seconds >= 0 for p in ours["phases"] for _, seconds in p.get("operations", []))


def test_plan_sizes_a_model_for_the_gpu(tiny_llama):
    found = report("plan", tiny_llama, "--device", "cuda")
    assert found["hardware"]["name"] == "Emulated GPU" and found["memory_bytes"] == 4 << 30
    assert found["hardware"]["limits"]["bandwidth_bytes_per_s"] == BANDWIDTH
    assert 0.7 < found["users_that_fit"] * found["kv_bytes_per_user"] / (4 << 30) < 0.8


def test_a_plan_for_other_hardware_needs_no_gpu():
    command = "plan", "llama-3.1-8b", "--hardware", "h100"
    with emulated(gpus=0):
        assert report(*command, "--device", "cuda") == report(*command)


def test_cache_lists_and_clears_the_kernels(tiny_llama, tmp_path):
    folder = "--cache-dir", tmp_path
    output("run", tiny_llama, "Hello", "--raw", "--max-tokens", 1, *ON_GPU, *folder)
    output("cache", "clear", tiny_llama, *folder)
    [entry] = report("cache", *folder)
    assert entry["kind"] == "GPU kernels" and entry["bytes"] > 0
    output("cache", "clear", *folder)
    assert report("cache", *folder) == []

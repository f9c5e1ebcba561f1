"""A GPU reads images with the CPU's bits."""

import pytest

from firstword import LLM, SamplingParams
from firstword.devices.cuda.runner import CudaRunner
from support.vision import noise, user

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_vl"])
def test_a_chat_with_an_image_beside_a_text(family, seeing, some_gpu, cache_dir):
    # Gemma 3's image crosses the edge of a span of attention.
    lead = "the " * (220 if family == "gemma3" else 2)
    prompts = [[user(lead, noise(50, 21), "then")], [7, 8, 9]]
    params = SamplingParams(seed=0, max_tokens=3, ignore_eos=True, logprobs=5, prompt_logprobs=1)
    options = {"cache_dir": cache_dir, "kv_memory": "512tokens", "threads": 1, "image_tokens": 12}
    found = []
    for device in "cpu", "cuda":
        with LLM(seeing(family), device=device, draft="off", **options) as llm:
            found.append([(x.logprobs, x.prompt_logprobs) for x in llm.generate(prompts, params)])
            is_on_gpu = isinstance(llm._service._vision.load()._encoder, CudaRunner)
            assert is_on_gpu == (device == "cuda")
    assert found[1] == found[0]

"""A fault fails only its own request, and a killed start or a hostile input leaves no damage."""

import json
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstword import LLM, ModelError, SamplingParams
from firstword.checkpoint.safetensors import read_header
from firstword.graph.graph import rewritten
from firstword.graph.ops.control import HostCall
from firstword.structured.guide import Guide
from firstword.text.detokenizer import Detokenizer
from firstword.text.parser import Parser
from firstword.text.reader import Reader
from support.checkpoints import copy_of, edit_json
from support.commands import assert_short_error, firstword
from support.serving import serving

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 900, "seed": 1, "extra_body": {"ignore_eos": True}}


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Guide, "mask"), (Guide, "banned"), (Guide, "forced"), (Guide, "advance"), (Parser, "feed")],
)
def test_a_fault_in_a_grammar_or_parser_fails_that_request_only(tiny_llama, owner, method):
    original = getattr(owner, method)

    def faulty(self, *arguments):
        if owner is Guide or self._answer_format.constrained:
            raise ZeroDivisionError
        return original(self, *arguments)

    with serving(tiny_llama) as server:
        expected = server.complete("the", **LONG).choices[0].text
        with mock.patch.object(owner, method, faulty):
            stream = server.complete("the", stream=True, **LONG)
            failed = server.fetch("/v1/completions", {"prompt": "a", "guided_regex": "a{9}"})
            assert "".join(chunk.choices[0].text for chunk in stream) == expected
        assert failed.status == (200 if method == "forced" else 500)  # drafts are not needed
        assert "ZeroDivision" not in failed.text
        assert server.fetch("/health").status == 200 and server.metric("kv_used_bytes") == 0


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"guided_regex": "a+"}, {"top_k": 2}])
def test_one_nan_among_the_logits_is_an_error(tiny_llama, settings):
    mended = threading.Event()

    def spoil(plan, inputs, output):
        if not mended.is_set():
            inputs[0][:, 7] = np.nan

    def spoiled(graph):
        def emit(builder, call, inputs):
            output = builder.apply(call.op, *inputs)
            if call.output is graph.output:
                builder.apply(HostCall("spoiling", spoil), output)
            return output

        return rewritten(graph, emit)

    with serving(tiny_llama, rewrite=spoiled) as server:
        response = server.fetch("/v1/completions", {"prompt": "a"} | settings)
        mended.set()
        assert response.status == 500 and "not finite" in response.text
        assert server.complete("a", max_tokens=1).choices


@pytest.mark.parametrize("moment", ["firstword.worker.packing.Packer.pack", "os.fsync"])
def test_packing_that_was_killed_leaves_nothing_in_the_way(tiny_llama, tmp_path, moment):
    script = (
        "import os, sys, firstword; from unittest import mock\n"
        f"mock.patch('{moment}', lambda *_: os.kill(os.getpid(), 9)).start()\n"
        "firstword.LLM(sys.argv[1], cache_dir=sys.argv[2])"
    )
    killed = subprocess.run([sys.executable, "-c", script, tiny_llama, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    params = SamplingParams(seed=0, logprobs=1)
    with LLM(tiny_llama, cache_dir=tmp_path) as again, LLM(tiny_llama) as other:
        assert again.generate("a", params)[0].logprobs == other.generate("a", params)[0].logprobs
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"vocab_size": 1 << 24, "hidden_size": 1 << 24}, "memory for its weights"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"intermediate_size": 1 << 24, "num_hidden_layers": 1024}, r"weights .* only [1-9]"),
    ],
)
def test_sizes_are_checked_before_anything_is_allocated(tiny_llama, tmp_path, sizes, words):
    edit_json(copy_of(tiny_llama, tmp_path) / "config.json", **sizes)
    with mock.patch("mmap.mmap", None), pytest.raises(ModelError, match=words):
        LLM(tmp_path / "model")


def test_no_pickle_is_read_and_no_code_in_the_folder_is_run(tiny_llama, tmp_path):
    folder, witness = copy_of(tiny_llama, tmp_path), tmp_path / "ran"
    for name in ("modeling", "jinja2"):
        (folder / f"{name}.py").write_text(f"open({str(witness)!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling.Model"})
    assert firstword("run", folder, "a", "--max-tokens", 1).returncode == 0
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(f"cos\nmkdir\n(V{witness}\ntR.".encode())
    assert_short_error(firstword("run", folder, "a"), "Pickled")
    assert not witness.exists()


JSON = st.recursive(
    st.none() | st.integers(-1, 2**65) | st.sampled_from(["F32", "BF16", "I4", ""]) | st.floats(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__"]), inner
        )
    ),
)


@given(changes=st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), JSON), top=JSON)
def test_any_safetensors_header_is_read_or_refused(tmp_path_factory, changes, top):
    path = tmp_path_factory.getbasetemp() / "model.safetensors"
    for header in ({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes}, top):
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
        try:
            tensors = read_header(path)
        except ModelError as error:
            assert path.name in str(error)
        else:
            assert all(tensor.offset + tensor.nbytes <= path.stat().st_size for tensor in tensors)


@given(tokens=st.lists(st.integers(17, 300) | st.integers(17, 49151), max_size=30))
def test_any_tokens_decode_as_their_bytes_do_at_once(smol, tokens):
    tokenizer = smol._service.tokenizer
    tokens = [*tokens, *tokenizer.encode(".")]  # so that no character is left open
    data = b"".join(map(tokenizer.token_bytes, tokens))
    assert "".join(map(Detokenizer(tokenizer).feed, tokens)) == data.decode(errors="replace")


@given(
    value=st.recursive(
        st.text(), lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=6
    )
)
def test_the_reader_finds_the_end_of_any_json_value(value):
    reader, text, parts = Reader(), json.dumps(value), []
    steps = reader.json_value(parts.append)
    for character in text + '}"]':
        reader.text += character
        next(steps, None)
    assert "".join(parts) == text

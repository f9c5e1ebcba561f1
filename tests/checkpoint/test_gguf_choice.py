"""Which GGUF file a folder or repository stands for."""

import logging

import pytest

from firstword import LLM, ModelError
from firstword.checkpoint.gguf.choosing import choose_gguf
from firstword.checkpoint.source import Folder
from firstword.checkpoint.stored import Stored
from support.checkpoints import copy_of
from support.gguf_files import convert


def choose(folder, names, quant):
    for name in names.split():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.gguf").touch()
    return choose_gguf(Folder(folder), quant, "place")


@pytest.mark.parametrize(
    ("names", "quant"),
    [
        ("g-Q8_0 mtp-g-Q8_0 mmproj-g-Q8_0 ._g-Q8_0", "Q8_0"),
        ("gemma-4-it-Q8_0 mtp-g-Q8_0 dflash-Q8_0 eagle3-g-Q8_0", "q8_0"),
        ("g-Q8_0 mtp-g-Q4_K_M g.mmproj-Q4_0 g.imatrix imatrix_unsloth ._g-Q4_0", ""),
        ("g-Q8_0 g-MTP-Q4_K_M g-lora-Q4_0", ""),
        ("g-Q8_0 g-MTP-Q8_0", "Q8_0"),
        ("g-MTP-Q4_K_M g-MTP-Q8_0", ""),
        ("g-MTP-Q8_0 g-Q8_0", "MTP-Q8_0"),
        ("g-Q4_K_M-imatrix g-Q8_0-imatrix", "Q4_K_M"),
        ("g-Q4_K_M g-UD-Q4_K_M g-UD-Q4_K_XL g-Q4_K_S g-Q4_0 g-IQ4_XS g-Q8_0 g-BF16", ""),
        ("g.i1-Q4_K_S g.i1-Q4_0 g.i1-IQ4_NL g.i1-Q5_K_M", ""),
        ("g-Q4_0 g-Q4_0_4_4 g-Q4_1", ""),
        ("qwen2.5-0.5b-q5_k_m qwen2.5-0.5b-q3_k_m qwen2.5-0.5b-q8_0 qwen2.5-0.5b-fp16", ""),
        ("phi-3-mini-4k-q4 phi-3-mini-4k-fp16", ""),
        ("g-MXFP4_MOE g-F16", ""),
        ("g-Q8_0 g-Q2_K g-F16", ""),
        ("g-F16 g-BF16", "F16"),
        ("Q4_K_M/g-Q4_K_M-00002-of-00002 Q4_K_M/g-Q4_K_M-00001-of-00002 g-Q2_K", ""),
        ("Q6_K/g-00001-of-00001 Q4_K_M/g-00001-of-00001", "Q6_K"),
        ("model backup/model", ""),
    ],
)
def test_the_first_of_these_names_is_chosen(tmp_path, names, quant):
    assert choose(tmp_path, names, quant) == f"{names.split()[0]}.gguf"


@pytest.mark.parametrize(
    ("names", "quant"),
    [
        ("llama-Q4_K_M qwen-Q8_0", ""),
        ("llama-Q4_K_M qwen-Q4_K_M", "Q4_K_M"),
        ("g-1b-Q4_K_M g-27b-Q4_K_M", "Q4_K_M"),
        ("g-Q8_0 mtp-g-Q4_0", "Q4_0"),
        ("one two", ""),
    ],
)
def test_no_guess_is_made_between_models_and_the_offered_names_work(tmp_path, names, quant):
    with pytest.raises(ModelError, match="one of") as caught:
        choose(tmp_path, names, quant)
    for offered in str(caught.value).partition("one of ")[2].removesuffix(".").split(", "):
        assert choose(tmp_path, names, offered).endswith(f"{offered}.gguf")


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        ("UD-Q4_K_XL", ["g-UD-Q4_K_XL"]),
        ("q4_k_xl", ["g-UD-Q4_K_XL"]),
        ("g-UD-Q4_K_XL", ["g-UD-Q4_K_XL"]),
        ("UD-Q6_K", ["UD-Q6_K/g-UD-Q6_K-00001-of-00002", "UD-Q6_K/g-UD-Q6_K-00002-of-00002"]),
        ("MTP-Q8_0", ["g-MTP-Q8_0"]),
        ("g-Q8_0", ["g-Q8_0"]),
        ("Q8_0", []),  # nothing is removed on a guess
        ("Q5_K_M", []),
    ],
)
def test_a_download_is_found_by_the_name_that_pulled_it(tmp_path, monkeypatch, quant, expected):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--maker--g" / "snapshots" / "commit"
    (snapshot / "UD-Q6_K").mkdir(parents=True)
    parts = (f"UD-Q6_K/g-UD-Q6_K-0000{number}-of-00002" for number in (1, 2))
    for name in ("g-UD-Q4_K_XL", "g-Q8_0", "g-MTP-Q8_0", *parts):
        (snapshot / f"{name}.gguf").touch()
    found = Stored(f"maker/g:{quant}").downloads
    assert sorted(found) == [snapshot / f"{name}.gguf" for name in expected]


def test_a_choice_is_said_and_an_adapter_does_not_hide_the_model(tiny_llama, tmp_path, caplog):
    folder = copy_of(tiny_llama, tmp_path)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    convert(tiny_llama, folder / "tiny-Q4_K_M.gguf")
    (folder / "tiny-Q8_0.gguf").touch()
    with caplog.at_level(logging.INFO, "firstword"):
        LLM(folder).close()
    assert "using tiny-Q4_K_M" in caplog.text


def test_a_file_that_is_no_model_is_named_for_what_it_is(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "a.gguf", edit=lambda writer: writer.add_type("adapter"))
    with pytest.raises(ModelError, match="is a LoRA adapter, not a model"):
        LLM(path)

"""A GGUF file with its mmproj file reads images as the checkpoint that they were made from.

benchmarks/gguf_towers.py puts every family through llama.cpp's own converter.
"""

import json
import shutil

import gguf
import pytest
from safetensors.numpy import load_file, save_file

from firstword import LLM, RequestError, SamplingParams
from firstword.checkpoint.gguf.choosing import choose_projector
from firstword.checkpoint.source import Folder
from firstword.checkpoint.store import Store
from support.commands import firstword
from support.gguf_files import convert
from support.vision import VOCAB, noise, user

CHAT = [user(noise(150, 61), "what")]
SCORED = SamplingParams(max_tokens=4, temperature=0, logprobs=3, ignore_eos=True)


@pytest.fixture(scope="module")
def text_gguf(seeing, tmp_path_factory):
    """The text model of the tiny SmolVLM."""
    folder = shutil.copytree(seeing("idefics3"), tmp_path_factory.mktemp("text") / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    stored = load_file(folder / "model.safetensors").items()
    text = {
        k.replace("text_model.", ""): v for k, v in stored if "text_model" in k or "lm_head" in k
    }
    save_file(text, folder / "model.safetensors")
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocab = saved["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in saved["added_tokens"]}
    vocab |= {f"[PAD{index}]": index for index in range(len(vocab), VOCAB)}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return convert(
        folder, folder.parent / "tiny-F32.gguf", edit=lambda w: w.add_add_space_prefix(False)
    )


def save_mmproj(folder, path, kind="idefics3", swapped=False):
    """The gguf package names its settings and its tensors."""
    tower = json.loads((folder / "config.json").read_text())["vision_config"]
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_clip_projector_type(kind)
    writer.add_vision_image_size(tower["image_size"])
    writer.add_vision_patch_size(tower["patch_size"])
    writer.add_vision_embedding_length(tower["hidden_size"])
    writer.add_vision_feed_forward_length(tower["intermediate_size"])
    writer.add_vision_block_count(tower["num_hidden_layers"])
    writer.add_vision_head_count(tower["num_attention_heads"])
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_preproc_image_size(processor["size"]["longest_edge"])
    writer.add_vision_image_mean(processor["image_mean"])
    writer.add_vision_image_std(processor["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower["num_hidden_layers"])
    for name, values in load_file(folder / "model.safetensors").items():
        if swapped:
            name = name.replace("fc1", "fc0").replace("fc2", "fc1").replace("fc0", "fc2")
        if "vision_model" in name or "connector" in name:
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("swapped", [False, True], ids=["today's", "an early converter's"])
def test_an_mmproj_file_gives_the_checkpoints_logits(swapped, seeing, text_gguf, tmp_path):
    save_mmproj(seeing("idefics3"), tmp_path / "mmproj-F32.gguf", swapped=swapped)
    answers = []
    for model in seeing("idefics3"), shutil.copy(text_gguf, tmp_path):
        with LLM(model, weights="full") as llm:
            answers.append(llm.chat(CHAT, SCORED))
    theirs, ours = answers
    assert ours.prompt_token_ids == theirs.prompt_token_ids and ours.token_ids == theirs.token_ids
    expected = [entry.logprob for entry in theirs.logprobs]
    assert [entry.logprob for entry in ours.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("problem", "words"),
    [("missing", "needs its mmproj"), ("foreign", "of type 'gemma3'"), ("cut", "cut short")],
)
def test_a_wrong_mmproj_file_costs_only_the_images(problem, words, seeing, text_gguf, tmp_path):
    path = tmp_path / "mmproj-F32.gguf"
    if problem != "missing":
        save_mmproj(seeing("idefics3"), path, "gemma3" if problem == "foreign" else "idefics3")
    if problem == "cut":
        path.write_bytes(path.read_bytes()[:-999])
    with LLM(shutil.copy(text_gguf, tmp_path)) as llm:
        with pytest.raises(RequestError, match=words):
            llm.chat(CHAT, SCORED)
        assert llm.chat([user("a")], SCORED).token_ids


@pytest.mark.parametrize(
    ("others", "chosen"),
    [
        ("mmproj-BF16 mmproj-F16 mmproj-F32", "mmproj-F16"),
        (
            "mmproj-model-f16 mmproj-gemma-3-4b-it-f16 gemma-3-12b-it-Q8_0",
            "mmproj-gemma-3-4b-it-f16",
        ),
        ("gemma-3-4b-it.mmproj-Q8_0 gemma-3-4b-it.mmproj-f16", "gemma-3-4b-it.mmproj-Q8_0"),
        ("mmproj-google_gemma-3-4b-f16 gemma-3-4b-it-Q8_0", "mmproj-google_gemma-3-4b-f16"),
        ("mmproj-gemma-3-12b-it-f16 gemma-3-12b-it-Q8_0", None),
        ("._mmproj-F16", None),
    ],
)
def test_a_model_finds_its_own_mmproj_file(others, chosen, tmp_path):
    for name in "gemma-3-4b-it-Q4_K_M", *others.split():
        (tmp_path / f"{name}.gguf").touch()
    found = choose_projector(Folder(tmp_path), "gemma-3-4b-it-Q4_K_M.gguf")
    assert found == (chosen and f"{chosen}.gguf")


def test_list_and_rm_count_a_packed_tower_with_its_model(seeing, text_gguf, tmp_path):
    save_mmproj(seeing("idefics3"), tmp_path / "mmproj-F32.gguf")
    model, cache = shutil.copy(text_gguf, tmp_path), tmp_path / "cache"
    environment = {"FIRSTWORD_CACHE_DIR": str(cache), "HF_HUB_CACHE": str(tmp_path / "hub")}
    assert firstword("pull", model, **environment).returncode == 0
    assert len(Store(cache).entries()) == 2
    listed = json.loads(firstword("list", "--json", **environment).stdout)
    assert [each["model"] for each in listed] == [str(model)]
    firstword("rm", model, **environment)
    assert not Store(cache).entries()

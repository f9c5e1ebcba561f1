"""Checks that every tiny model with a tower reads images the same after llama.cpp's converter.

python benchmarks/gguf_towers.py LLAMA_CPP_SOURCE [FAMILY ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from converting import add_padded_tokenizer, convert
from firstword import LLM, SamplingParams

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import vision
from support.checkpoints import edit_json

# An mmproj file records no sizes for these processors, so both sides are given the same bound.
BOUND = 70


def save(family: str, folder: Path) -> None:
    if family.startswith("gemma4"):  # its converter wants byte fallback
        vision.save_tiny(family, folder, vocab_size=vision.tokenizer().get_vocab_size())
    else:
        vision.save_tiny(family, folder, vocab_size=49200)
        add_padded_tokenizer(folder, 49152)
        edit_json(folder / "tokenizer_config.json", bos_token="<|im_start|>")
        saved = json.loads((folder / "tokenizer.json").read_text())
        for index, token in enumerate(vision.SPECIAL, 49152):
            saved["added_tokens"].append(saved["added_tokens"][0] | {"id": index, "content": token})
        (folder / "tokenizer.json").write_text(json.dumps(saved))
    usual = {"image_mean": [0] * 3, "image_std": [1] * 3, "image_seq_length": 64}
    processor = folder / "preprocessor_config.json"
    settings = usual | json.loads(processor.read_text())
    if family.startswith("qwen"):
        del settings["size"]
    processor.write_text(json.dumps(settings))
    as_published(family, folder)


def as_published(family: str, folder: Path) -> None:
    """The converter knows only the names and layouts of the published checkpoints."""
    config, tensors = json.loads((folder / "config.json").read_text()), {}
    if family in ("idefics3", "smolvlm"):
        config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    if family == "gemma3":  # a GGUF file does not record the pattern of sliding layers
        config["text_config"]["layer_types"] = ["sliding_attention"] * 3
    if family == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 8}
    if family == "gemma4":
        config["text_config"]["pad_token_id"] = 0
    for name, values in load_file(folder / "model.safetensors").items():
        if family == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        is_turned = family == "qwen3_vl_moe" and ".experts." in name
        tensors[name] = values.swapaxes(1, 2).copy() if is_turned else values
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def logprobs(model: Path, cache: Path) -> list[float]:
    chat = [vision.user(vision.noise(150, 61), vision.noise(45, 83, seed=1))]
    options = {"image_tokens": BOUND, "cache_dir": cache, "chat_template": cache / "template"}
    with LLM(model, weights="full", **options) as llm:
        params = SamplingParams(max_tokens=8, temperature=0, logprobs=0, ignore_eos=True)
        return [entry.logprob for entry in llm.chat(chat, params).logprobs or ()]


def check(source: Path, family: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder, path = Path(name, "model"), Path(name, "model.gguf")
        save(family, folder)
        # The prompt has no text, since the converter changes a tiny tokenizer's spaces.
        image = vision.spelling(family)[0]
        Path(name, "template").write_text(
            f"{{% for _ in messages[0].content %}}{image}{{% endfor %}}"
        )
        try:
            convert(source, folder, path, "f32")
            convert(source, folder, Path(name, "mmproj-model.gguf"), "f32", "--mmproj")
        except SystemExit as failure:
            print(f"{family}: not converted: {str(failure).splitlines()[-1]}", flush=True)
            return False
        found = np.abs(np.subtract(*(logprobs(each, Path(name)) for each in (path, folder)))).max()
    print(f"{family}: log-probabilities differ by {found:.1e}", flush=True)
    return bool(found < 1e-2)


if __name__ == "__main__":
    families = sys.argv[2:] or vision.FAMILIES | vision.RELATIVES
    results = [check(Path(sys.argv[1]), family) for family in families]
    sys.exit(not all(results))

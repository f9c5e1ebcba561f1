"""Pictures that the tests draw, and tiny random models that read them."""

import base64
import io
import json
import re

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from support import checkpoints

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCAB = 340
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
SPECIAL = [
    *("<image>", "<fake_token_around_image>", "<global-img>", *_TILES),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<|image>", "<image|>", "<|image|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
]
_HALF = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_BLOCKS = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
_SIGLIP = _BLOCKS | {"num_attention_heads": 2, "patch_size": 4}
_GEMMA4 = _BLOCKS | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 300,
}
_QWEN = {
    "depth": 3,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_heads": 2,
    "patch_size": 4,
    "num_position_embeddings": 36,
    "out_hidden_size": 78,
}
_QWEN_PROCESSOR = _HALF | {"patch_size": 4, "size": {"shortest_edge": 1024, "longest_edge": 6400}}
_OPEN = {"use_bidirectional_attention": "vision"}
_SHARES = {"rope_type": "default", "mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
# By model_type, and a word for a variant: the text family with its changes, the tower, the
# model's own settings and the processor's.
FAMILIES = {
    "idefics3": (
        ("llama", {}),
        _SIGLIP | {"image_size": 32},
        {"scale_factor": 2},
        _HALF | {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    ),
    "gemma3": (
        ("gemma3_text", {"num_hidden_layers": 3, "sliding_window_pattern": 2}),
        _SIGLIP | {"image_size": 64, "vision_use_head": False},
        {"mm_tokens_per_image": 64},
        _HALF | {"size": {"height": 64, "width": 64}},
    ),
    "gemma4": (
        ("gemma4_text", {"pad_token_id": 3}),
        _GEMMA4 | {"use_clipped_linears": True},
        {},
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
    "gemma4 open": (
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "pad_token_id": 0} | _OPEN),
        _GEMMA4 | {"standardize": True},
        {},
        {"patch_size": 4, "max_soft_tokens": 70},
    ),
    "gemma4_unified": (
        ("gemma4_unified_text", {"pad_token_id": 0} | _OPEN),
        {"patch_size": 4, "mm_embed_dim": 50, "output_proj_dims": 50, "mm_posemb_size": 80},
        {},
        {"patch_size": 12, "pooling_kernel_size": 1, "max_soft_tokens": 70},
    ),
    "qwen3_vl": (
        ("qwen3_vl_text", {}),
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
        {},
        _QWEN_PROCESSOR,
    ),
    "qwen3_5": (("qwen3_5_text", {"rope_parameters": _SHARES}), _QWEN, {}, _QWEN_PROCESSOR),
}
RELATIVES = {
    "smolvlm": FAMILIES["idefics3"],
    "qwen3_vl_moe": (("qwen3_vl_moe_text", {}), *FAMILIES["qwen3_vl"][1:]),
    "qwen3_5_moe": (("qwen3_5_moe_text", {"rope_parameters": _SHARES}), *FAMILIES["qwen3_5"][1:]),
}
# What a family's template writes for an image, the token of its rows, and its image processor.
_SPELLINGS = {
    "idefics3|smolvlm": ("<image>", "<image>", "Idefics3"),
    "gemma3": ("<start_of_image>", "<image_soft_token>", "Gemma3"),
    "gemma4": ("<|image|>", "<|image|>", "Gemma4"),
    "qwen": ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "Qwen2VL"),
}
_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)


def draw(word="STOP", size=(640, 300), colour="red"):
    image = Image.new("RGB", size, "white")
    pen, side = ImageDraw.Draw(image), min(size)
    pen.rectangle((0, 0, size[0], side // 8), fill=colour)
    font = ImageFont.load_default(max(1, min(side // 3, size[0] // (len(word) or 1))))
    pen.text((size[0] // 2, size[1] // 2), word, "black", font, anchor="mm")
    return image


def noise(width, height, seed=0):
    """Its pixels are blotches, so that resizing keeps their contrast."""
    blotches = np.random.default_rng(seed).integers(0, 256, (9, 11, 3), np.uint8)
    return Image.fromarray(blotches).resize((width, height))


def saved(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"


def user(*items, **fields):
    """A message of texts and images, in transformers' shape."""
    parts = [
        {"type": "text", "text": x}
        if isinstance(x, str)
        else {"type": "image", "image": x} | fields
        for x in items
    ]
    return {"role": "user", "content": parts}


def spelling(family):
    return next(each for pattern, each in _SPELLINGS.items() if re.match(pattern, family))


def tokenizer():
    backend = checkpoints.tiny_tokenizer()
    backend.add_special_tokens(SPECIAL)
    return backend


def template(family):
    content = _CONTENT.replace("IMAGE", spelling(family)[0])
    return checkpoints.TEMPLATE.replace("{{ m.content }}", content)


def save_tiny(family, folder, vocab_size=VOCAB):
    import torch
    import transformers

    (text_family, changes), tower, own, processor = (FAMILIES | RELATIVES)[family]
    text = checkpoints.tiny_config(text_family, vocab_size=vocab_size, **changes)
    text.vocab_size_per_layer_input = vocab_size
    ids = {"image_token_id": tokenizer().token_to_id(spelling(family)[1])}
    config = transformers.AutoConfig.for_model(
        family.split()[0], text_config=text.to_dict(), vision_config=dict(tower), **own, **ids
    )
    model = checkpoints.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    with torch.no_grad():
        for name, buffer in model.named_buffers():
            if name.endswith(("_min", "_max")) and "k_proj" not in name:  # those stay infinite
                buffer.fill_(-1.5 if name.endswith("_min") else 2)
            elif name.endswith("std_scale"):
                buffer.normal_(1, 0.2)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template(family)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def their_inputs(family, folder, messages):
    """The pixels come from the family's image processor, and the text from its own processor.

    That is given only what it reads, since a whole one needs a video processor and torchvision.
    """
    import types

    import torch
    import transformers

    inline, row, kind = spelling(family)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    image_processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    extra = {"return_row_col_info": True} if kind == "Idefics3" else {}
    inputs = dict(image_processor([images] if extra else images, return_tensors="pt", **extra))
    processor = types.SimpleNamespace(
        image_processor=image_processor,
        image_token=row,
        image_seq_len=16,
        fake_image_token="<fake_token_around_image>",
        global_image_tag="<global-img>",
        boi_token="<|image>",
        eoi_token="<image|>",
        full_image_sequence=f"\n\n<start_of_image>{row * 64}<end_of_image>\n\n",
    )
    replace = getattr(transformers, f"{kind.replace('2VL', '3VL')}Processor").replace_image_token
    backend = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    first, *rest = backend.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    ).split(row if row in inline else inline)
    text = first + "".join(replace(processor, inputs, i) + after for i, after in enumerate(rest))
    ids = torch.tensor([backend.encode(text, add_special_tokens=False)])
    for name in "rows", "cols", "num_crops", "num_soft_tokens_per_image":
        inputs.pop(name, None)
    types_name = {"Idefics3": None, "Gemma3": "token_type_ids"}.get(kind, "mm_token_type_ids")
    if types_name:
        inputs[types_name] = (ids == backend.convert_tokens_to_ids(row)).long()
    return inputs | {"input_ids": ids}


def their_logits(model, inputs, answer):
    """The logits of the prompt's positions, and then of the answer's."""
    import torch

    inputs, added = dict(inputs), torch.tensor([answer], dtype=torch.long)
    for name in inputs.keys() & {
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "mm_token_type_ids",
    }:
        more = {"input_ids": added, "attention_mask": torch.ones_like(added)}.get(name, 0 * added)
        inputs[name] = torch.cat([inputs[name], more], dim=1)
    if model.config.model_type == "gemma4_unified":
        # Its `forward` opens the full layers to images too, unlike its `generate` and llama.cpp.
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        types = inputs["mm_token_type_ids"]
        inputs["attention_mask"] = model.create_masks_for_generate(
            model.config, embedded, None, None, None, types
        )
    with torch.no_grad():
        return model(**inputs).logits[0].numpy()


def their_model(folder):
    import torch
    import transformers

    settings = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, **settings).eval()

"""LoRA adapters with random weights, made and run by peft."""

import json
import math
import re
from dataclasses import replace

import gguf
import numpy as np
from safetensors.numpy import load_file

from support.logits import engine_of, load_their_model, plan_for


def save_adapter(base, folder, seed=0, spread=0.05, skip=(), **config):
    """Saves an adapter, by default of every linear layer that runs except the output layer."""
    import peft
    import torch

    model = load_their_model(base)
    if "target_modules" not in config:
        called = {}
        for name, module in model.named_modules():
            if type(module).__name__ in ("Linear", "Conv1D") and not name.endswith(
                ("lm_head", *skip)
            ):
                module.register_forward_hook(lambda *_, name=name: called.update({name: None}))
        model(torch.tensor([[5, 6]]))
        config["target_modules"] = list(called)
        parameters = dict(model.named_parameters())
        stacks = [name for name, x in parameters.items() if x.ndim == 3 and ".experts." in name]
        routers = [n for n in parameters if re.search(r"\.(gate|router)\.weight", n)]
        routers = [name for name in routers if name.removesuffix(".weight") not in called]
        config["target_parameters"] = stacks + routers or None
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 6, "lora_alpha": 9} | config))
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                weight.normal_(0, spread)
    adapted.save_pretrained(folder)
    return folder


def peft_logits(base, adapter, tokens):
    import peft
    import torch

    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(load_their_model(base), adapter).eval()
        return model(torch.tensor([tokens])).logits[0].numpy()


def step_logits(llm, tokens, adapters):
    """Runs the tokens once for each adapter's number, all in one step."""
    runner, blocks = engine_of(llm).runner, math.ceil(len(tokens) / 16)
    spans = [(tokens, 0, range(i * blocks, (i + 1) * blocks)) for i in range(len(adapters))]
    numbers = [number for number in adapters for _ in tokens]
    rows = runner.outputs(replace(plan_for(runner.groups, spans), adapters=numbers))
    return np.array([row.copy() for row in rows]).reshape(len(adapters), len(tokens), -1)


def convert_adapter(base, folder, path):
    """Writes a Llama's adapter as GGUF. benchmarks/adapters.py uses llama.cpp's own converter."""
    config = json.loads((base / "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    alpha = json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    writer.add_float32("adapter.lora.alpha", alpha)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, half, _ = name.removeprefix("base_model.model.").rsplit(".", 2)
        if half == "lora_B" and (count := heads.get(module.rpartition(".")[2])):
            pairs = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2)
            values = pairs.reshape(values.shape)
        writer.add_tensor(f"{names.get_name(module)}.weight.{half.lower()}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Downloads the real models ahead of the tests, which themselves stay off the network.

The files are named, because a mirror of the hub may serve only those that a model needs.
"""

from huggingface_hub import hf_hub_download

FILES = [
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
]
for repo, others in {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ["special_tokens_map.json"],
    "openai-community/gpt2": [],
}.items():
    for name in FILES + others:
        hf_hub_download(repo, name)

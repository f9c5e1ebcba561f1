"""Downloads the real models ahead of the tests, which themselves stay off the network."""

from huggingface_hub import snapshot_download

for repo in ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"):
    snapshot_download(
        repo, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )

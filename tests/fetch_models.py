"""Downloads the real models ahead of the tests, which themselves stay off the network.

The files are named, because a mirror of the hub may serve only those that a model needs.
"""

from huggingface_hub import hf_hub_download

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
OLDER = ["generation_config.json", "merges.txt", "vocab.json"]
for repo, others in {
    "HuggingFaceTB/SmolLM2-135M-Instruct": [*OLDER, "special_tokens_map.json"],
    "openai-community/gpt2": OLDER,
    "ibm-granite/granite-4.0-350m": ["chat_template.jinja"],
    "ibm-granite/granite-3.1-1b-a400m-instruct": [],
    "HuggingFaceTB/SmolVLM-256M-Instruct": [
        *OLDER,
        *("chat_template.json", "preprocessor_config.json", "processor_config.json"),
    ],
}.items():
    for name in FILES + others:
        hf_hub_download(repo, name)

PIPELINE = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
for repo, others in {
    "sentence-transformers/all-MiniLM-L6-v2": [*PIPELINE, "vocab.txt"],
    "sentence-transformers/all-mpnet-base-v2": PIPELINE,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": PIPELINE,
    "intfloat/e5-small-v2": PIPELINE,
    "FacebookAI/xlm-roberta-base": [],
    "cross-encoder/ms-marco-MiniLM-L6-v2": [],
}.items():
    for name in FILES + others:
        hf_hub_download(repo, name)

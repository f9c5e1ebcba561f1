"""Finds a model's files, reads them, and keeps their packed weights on disk.

`locate` turns a MODEL argument into a `Checkpoint`, which offers the config, tokenizer and tensors
under the names that transformers uses, whether they come from safetensors or GGUF, on disk or on
the hub. `matching` pairs those tensors with the weights that a model needs, and `store` caches
them once the `worker` package has packed them.

This package may import `graph`, and base modules such as `config` and `files`. It must not import
`models` or any layer above it.
"""

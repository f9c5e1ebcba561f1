"""Finds a model's files, reads them, and packs their weights for the kernels.

`locate` turns a MODEL argument into a `Checkpoint`, which offers the config, tokenizer and tensors
under the names that transformers uses, whether they come from safetensors or GGUF, on disk or on
the hub. `matching` pairs those tensors with the weights that a model needs, `packing` converts
them, and `store` caches the result on disk.

This package may import the descriptions of weights, the routines that pack them, and base modules
such as `config` and `files`. It must not import `models` or any layer above it.
"""

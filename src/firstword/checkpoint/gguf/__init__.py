"""Reads GGUF files, and presents them as the checkpoint that transformers would have saved.

`header` parses a file. `families`, `names` and `tokenizer` translate its settings, tensor names and
vocabulary, and `model` joins these into a `Checkpoint`. `blocks` unpacks quantization blocks, which
have nothing to do with the blocks of the KV cache.

This package may import what `checkpoint` may, and that package's shared types. It must not import
`locate` or `hub`, which are built on it.
"""

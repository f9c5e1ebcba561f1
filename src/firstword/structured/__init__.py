"""Structured output: JSON schemas, tools, the grammars made from them, and their token masks.

`schema` and `tools` check what a request gives, `lark` writes grammars, `grammars` compiles them,
and `guidance` puts those steps together into the `guide.Guide` that masks one answer's tokens.

This package imports only `request` and `errors`, so that both `text` and `sampling` can use it.
llguidance is slow to import: only `grammars` loads it, only `guidance` imports `grammars`, and
callers import `guidance` when they first need it.
"""

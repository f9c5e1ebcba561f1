"""Structured output: JSON schemas, tools, the grammars made from them, and their token masks.

`schema` and `tools` check what a request gives. `tightening` rewrites a schema that must hold, with
the help of `rules`, `cases`, `scalars` and `patterns`, and `loosening` one that need not. `lark`
and `values` write grammars, `grammars` compiles them, and `guidance` puts those steps together into
the `guide.Guide` that masks one answer's tokens.

This package imports only `request`, `errors` and `lanes`, so that both `text` and `sampling` can
use it. llguidance is slow to import, so only `grammars` and the functions that need it load it.
Only `guidance` imports `grammars`, and callers import `guidance` when they first need it.
"""

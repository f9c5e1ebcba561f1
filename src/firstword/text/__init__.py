"""Everything between text and token ids, in both directions.

On the way in, `prompts` turns a prompt or a chat into checked token ids, using `messages`,
`conversation`, `template` and `tokenizer`. On the way out, `detokenizer` turns tokens into text,
and `parser` sorts that into reasoning, content and tool calls, which `dialects` can read.

This package may import `structured`, `checkpoint`, `request` and `errors`. It knows nothing of the
engine.
"""

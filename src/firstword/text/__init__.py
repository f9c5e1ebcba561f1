"""Everything between text and token ids, in both directions.

On the way in, `prompts` turns a prompt or a chat into checked token ids, using `messages`,
`conversation`, `template` and `tokenizer`. On the way out, `detokenizer` turns tokens into text,
and `parser` sorts that into reasoning, content and tool calls, which `dialects` can read.
`history` rewrites earlier turns for a template, `thinking` knows the markers around reasoning, and
`channels` knows the messages of an answer in Harmony. `passages` prepares texts for an encoder.

This package may import `structured`, `checkpoint`, `request` and `errors`. It knows nothing of the
engine.
"""

"""Everything between text and token ids, in both directions.

On the way in, `prompts` turns a prompt or a chat into checked token ids. For a chat, `messages`
checks it, `conversation` fits it to the template with `roles` and `history`, and `chat_prompt`
renders it with `template` and `chat_images`. `infill` builds fill-in-the-middle prompts, and
`passages` prepares texts for an encoder.

On the way out, `detokenizer` turns tokens into text, and `parser` sorts that into reasoning,
content and tool calls. `thinking`, `channels`, `dialects` and `turn_ends` know the markers.

This package may import `structured` and the layers below it. It knows nothing of the engine.
"""

"""Answers a file of prompts offline, and resumes where an earlier run stopped.

`rows` parses the input, `requests` and `openai_format` make a request of each row, `runner` submits
them, and `results` owns the output file, whose format must stay readable from release to release.
`texts` and `vectors` are the input and the work of `firstword embed`. `decoding` and `tables` read
the files of both commands.

This package may import `service`, the layers below it, and the server's OpenAI bodies and replies.
"""

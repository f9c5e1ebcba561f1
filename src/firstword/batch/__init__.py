"""Answers a JSONL file of prompts offline, and resumes where an earlier run stopped.

`rows` parses the input, `runner` submits the rows to the service, and `results` owns the output
file, whose format must stay readable from release to release. `texts` and `vectors` are the input
and the work of `firstword embed`.

This package may import `service` and the layers below it, but not `server`, `insight` or `cli`.
"""

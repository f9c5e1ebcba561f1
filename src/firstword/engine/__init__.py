"""The loop that schedules, runs and records steps, and the router between several such engines.

An engine works on jobs, which are token ids and a task. It reaches hardware only through a
`Runner`, and it knows no text: a job's listener is told of each token. encoder.py is the whole
engine of a model that embeds or reranks.
"""

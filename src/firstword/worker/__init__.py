"""Turns a checkpoint into a runner, within the memory and threads that the process has.

`build_runner` in building.py is the one way to get a language model's runner, encoding.py does the
same for an encoder, and resources.py owns the budget.
This package imports models, checkpoints and devices, and knows nothing of requests.
"""

"""Drafters, which propose the next few tokens so that one step can check them all.

A draft token is kept only if it equals the model's own choice, so nothing here can change an
answer. The package lies above the scheduler because a draft model reuses its block pool.
"""

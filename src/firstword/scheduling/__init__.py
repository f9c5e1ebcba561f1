"""Decides which tokens each step computes, and which blocks hold them.

The scheduler works on token ids, block numbers and hashes. It holds no tensors and no text, and
imports no device. caches/ has one manager for each kind of cache group.
"""

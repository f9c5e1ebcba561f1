"""Tests that hold every later version to the behaviour of release 0.1.0 (commit 38eb78f).

That release produced every expected value here. A later version may add names and fields, but
whatever these tests assert must stay true.
"""

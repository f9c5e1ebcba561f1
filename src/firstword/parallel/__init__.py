"""Runs a model on several processes: the MPI transport, its supervision, and a rank's program.

The engine's process stays outside the MPI job and sees each replica as one `RemoteRunner`. The
rewrites that split a graph are in graph/rewrites. This package knows nothing of scheduling.
"""

"""What a model computes, as data: its operations, the tracer that records them, and rewrites.

A model's `forward` runs once on the tracer and leaves a `Graph` of calls. Rewrites turn one graph
into another, and a device compiles the result. Nothing here runs native code or knows a device.
"""

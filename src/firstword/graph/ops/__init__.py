"""The closed set of operations. Each is a dataclass with its output's shape, its NumPy reference
and the rule by which tensor parallelism splits it. Tensors are [rows, width].
"""

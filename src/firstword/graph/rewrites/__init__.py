"""Functions from one graph to another. They keep KV formats and parallelism out of the models."""

"""A loaded model behind its running engines. A service is the only way in to them.

A language model has a `Service`, and one that embeds or reranks an `EncoderService`. `opening`
chooses between them. A server keeps its services in a `registry`, which loads them on demand.

The library, the server, batches and `explain` all prepare requests, submit them and read
statistics here. This package joins text to the engine, and knows nothing of HTTP.
"""

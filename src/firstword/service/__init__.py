"""A loaded model behind its running engines. `Service` is the only way in to them.

The library, the server, batches and `explain` all prepare requests, submit them and read
statistics here. This package joins text to the engine, and knows nothing of HTTP.
"""

"""KV blocks on disk, which outlive eviction and restarts. It is a cache, and may lose any entry.

store.py keeps the files within their size, and tier.py moves blocks between them and one engine.
The package imports the scheduler and the `Runner` interface, and knows no text.
"""

"""KV blocks on disk, which outlive eviction and restarts. It is a cache, and may lose any entry.

store.py keeps the files within their size, and writer.py changes them in the background. cache.py
has one model's keys and reads, and tier.py moves blocks between the files and one engine.
The package imports the scheduler and the `Runner` interface, and knows no text.
"""

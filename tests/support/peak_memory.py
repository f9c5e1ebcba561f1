import gc
import tracemalloc


def traced_bytes(work):
    """Returns the bytes that Python allocated for `work`: those that it kept, and their peak."""
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

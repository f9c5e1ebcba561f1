"""An LLM inference engine for CPUs and GPUs. __all__ names its whole public interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from firstword.errors import EngineError, FirstwordError, ModelError, OptionError, RequestError
from firstword.request import (
    Logprob,
    Piece,
    RerankResult,
    Result,
    SamplingParams,
    Timings,
    ToolCall,
)

if TYPE_CHECKING:
    from firstword.async_llm import AsyncLLM
    from firstword.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "EngineError",
    "FirstwordError",
    "Logprob",
    "ModelError",
    "OptionError",
    "Piece",
    "RequestError",
    "RerankResult",
    "Result",
    "SamplingParams",
    "Timings",
    "ToolCall",
]
_HEAVY = {"LLM": "firstword.llm", "AsyncLLM": "firstword.async_llm"}


def __getattr__(name: str) -> object:
    """Loads the engine on first use, so that `firstword --help` does not wait for it."""
    if name not in _HEAVY:
        raise AttributeError(f"module 'firstword' has no attribute {name!r}")
    return getattr(import_module(_HEAVY[name]), name)

"""The ways in which model families write tool calls. One file a dialect."""

from firstword.text.dialects.dialect import Dialect
from firstword.text.dialects.gemma import Gemma
from firstword.text.dialects.hermes import Hermes
from firstword.text.dialects.llama3 import Llama3
from firstword.text.dialects.mistral import Mistral
from firstword.text.dialects.qwen_xml import QwenXML

_DIALECTS: tuple[type[Dialect], ...] = (Gemma, Mistral, QwenXML, Hermes, Llama3)


def detect(template: str) -> Dialect | None:
    return next((kind(template) for kind in _DIALECTS if kind.is_spoken_by(template)), None)

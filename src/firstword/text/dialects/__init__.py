"""The syntaxes in which model families write tool calls, with one file for each dialect.

A dialect both reads calls and writes the grammar that enforces them. It may import `structured` and
`text.reader`. To add one, subclass `dialect.Dialect` and list it in `_DIALECTS`.
"""

from firstword.text.dialects.dialect import Dialect
from firstword.text.dialects.gemma import Gemma
from firstword.text.dialects.hermes import Hermes
from firstword.text.dialects.llama3 import Llama3
from firstword.text.dialects.mistral import Mistral
from firstword.text.dialects.qwen_xml import QwenXML

# The first match wins, so QwenXML precedes Hermes, whose opener it shares.
_DIALECTS: tuple[type[Dialect], ...] = (Gemma, Mistral, QwenXML, Hermes, Llama3)


def detect(template: str) -> Dialect | None:
    """Returns the dialect that a chat template's source uses, if it is a known one."""
    return next((kind(template) for kind in _DIALECTS if kind.is_spoken_by(template)), None)

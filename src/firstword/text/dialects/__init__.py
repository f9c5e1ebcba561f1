"""The syntaxes in which model families write tool calls, with one file for each kind of syntax.

A dialect both reads calls and writes the grammar that enforces them. It may import `structured`,
and `reader`, `messages`, `history` and `channels` from `text`. To add one, subclass
`dialect.Dialect` and list it in `_DIALECTS`.
"""

from firstword.text.dialects.dialect import Dialect
from firstword.text.dialects.gemma import Gemma
from firstword.text.dialects.harmony import Harmony
from firstword.text.dialects.hermes import Hermes
from firstword.text.dialects.json_list import Granite3, Nemotron
from firstword.text.dialects.llama3 import Llama3
from firstword.text.dialects.mistral import Mistral
from firstword.text.dialects.pythonic import LFM2, OLMo3
from firstword.text.dialects.sections import DeepSeek, Kimi
from firstword.text.dialects.tagged import GLM, QwenXML

# The first match wins, so QwenXML and GLM precede Hermes, whose opener they share.
_DIALECTS: tuple[type[Dialect], ...] = (
    *(Harmony, Gemma, Mistral, QwenXML, GLM, Hermes, Llama3),
    *(Granite3, Nemotron, LFM2, OLMo3, DeepSeek, Kimi),
)


def detect(template: str) -> Dialect | None:
    """Returns the dialect that a chat template's source uses, if it is a known one."""
    return next((kind(template) for kind in _DIALECTS if kind.is_spoken_by(template)), None)

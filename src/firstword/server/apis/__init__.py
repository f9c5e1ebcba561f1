"""The APIs that the server speaks, one folder each.

A folder owns its routes, request bodies, replies and error shape, and exports them as one
`server.api.Api`. It may import the server's plumbing, but not another API's folder.
"""

from firstword.server.api import Api
from firstword.server.apis.anthropic import ANTHROPIC
from firstword.server.apis.cohere import COHERE
from firstword.server.apis.llama_cpp import LLAMA_CPP
from firstword.server.apis.ollama import OLLAMA
from firstword.server.apis.openai import OPENAI

# The first also sets the credential and the error shape of paths that belong to no API.
APIS: tuple[Api, ...] = (OPENAI, ANTHROPIC, LLAMA_CPP, COHERE, OLLAMA)

"""The routes of Ollama's that describe models, and those that would change them."""

import asyncio
import re
import time

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException

from firstword.errors import EngineError, FirstwordError
from firstword.server.apis.ollama.bodies import OllamaShowBody
from firstword.server.apis.ollama.replies import timestamp
from firstword.server.bodies import describe_body, read_body
from firstword.server.json_text import Json
from firstword.server.models import choice_of, facts_of
from firstword.server.state import state_of, visit_of
from firstword.service.choosing import Choice, choices
from firstword.service.offers import ModelFacts

# Clients compare this with Ollama's own releases to learn what they may send.
_API_VERSION = "0.12.11"
_NEVER_S = 100 * 365 * 86400
_THINKING = re.compile(r"<think>|enable_thinking|reasoning_effort|\[THINK\]")
_INSTEAD = {
    "pull": "Run `firstword pull HUB_ID` on the server.",
    "delete": "Run `firstword rm MODEL` on the server.",
    "copy": "Name a model with `firstword serve NAME=MODEL`.",
    "create": "Give a model its name, options and adapters with `firstword serve --config FILE`.",
    "push": "Upload a model with `hf upload`.",
}

router = APIRouter()


def _details(choice: Choice, facts: ModelFacts) -> Json:
    billions = facts.parameters / 1e9
    weights = choice.entry.offer.weight_format(facts)
    return {
        "parent_model": choice.entry.offer.name if choice.adapter else "",
        "format": "gguf" if facts.is_gguf else "safetensors",
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.0f}M",
        "quantization_level": weights.upper(),
    }


async def _listed(request: Request) -> list[tuple[Choice, Json]]:
    """A model whose files cannot be read is left out."""
    listed = []
    for choice in choices(state_of(request).ready()):
        if facts := await facts_of(choice.entry):
            name = choice.name if ":" in choice.name else f"{choice.name}:latest"
            about = {
                "name": name,
                "model": name,
                "modified_at": timestamp(facts.modified_at),
                "size": facts.nbytes,
                "digest": facts.digest(name),
                "details": _details(choice, facts),
            }
            listed.append((choice, about))
    return listed


@router.get("/api/tags")
async def ollama_tags(request: Request) -> Json:
    return {"models": [about for _, about in await _listed(request)]}


@router.get("/api/ps")
async def ollama_ps(request: Request) -> Json:
    """Lists the models that are loaded, with the size of their weights in memory."""
    models = []
    for choice, about in await _listed(request):
        if service := choice.entry.service:
            left_s = min(choice.entry.expires_at - time.monotonic(), choice.entry.keep_alive_s)
            size = service.setup.weight_bytes
            about |= {
                "size": size,
                "size_vram": 0 if service.options.gpu_index is None else size,
                "context_length": service.setup.max_context,
                "expires_at": timestamp(time.time() + min(left_s, _NEVER_S)),
            }
            models.append(about)
    return {"models": models}


@router.post("/api/show", openapi_extra=describe_body(OllamaShowBody, {}))
async def ollama_show(request: Request) -> Json:
    """Describes a model without loading it. Its template is Jinja's, and not Go's."""
    body = await read_body(request, OllamaShowBody)
    visit_of(request).model_name = body.model or body.name
    choice = choice_of(request)
    entry = choice.entry
    try:
        facts, (template, fills_in) = await asyncio.to_thread(
            lambda: (entry.facts, entry.prompting)
        )
    except FirstwordError as error:
        raise EngineError(f"{choice.name} cannot be read. {error}") from None
    generates, service = "generate" in facts.tasks, entry.service
    can = {
        "completion": generates,
        "tools": generates and template,
        "thinking": generates and _THINKING.search(template or ""),
        "insert": generates and fills_in,
        "vision": generates and facts.reads_images,
        "embedding": "embed" in facts.tasks,
    }
    return {
        "modelfile": f"FROM {choice.name}\n",
        "parameters": "",
        "template": template or "",
        "details": _details(choice, facts),
        "model_info": {
            "general.architecture": facts.family,
            "general.basename": choice.name,
            "general.parameter_count": facts.parameters,
            f"{facts.family}.block_count": facts.layers,
            f"{facts.family}.context_length": service.setup.max_context
            if service
            else facts.max_context,
            f"{facts.family}.embedding_length": facts.width,
        },
        "capabilities": [name for name, is_able in can.items() if is_able],
        "modified_at": timestamp(facts.modified_at),
    }


@router.get("/api/version")
async def ollama_version() -> Json:
    """Gives the release of Ollama whose API this follows."""
    return {"version": _API_VERSION}


def _refuse_changes(action: str, path: str) -> None:
    async def refuse() -> None:
        raise HTTPException(
            501, f"A request never changes this server's models. {_INSTEAD[action]}"
        )

    methods = ["POST", "DELETE", "HEAD"]
    router.add_api_route(path, refuse, methods=methods, include_in_schema=False)


for _action in _INSTEAD:
    _refuse_changes(_action, f"/api/{_action}")
_refuse_changes("create", "/api/blobs/{digest}")

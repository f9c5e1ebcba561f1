"""Fields of OpenAI and vLLM requests that we spell otherwise, or cannot honour."""

from collections.abc import Mapping
from typing import Any, NoReturn

from firstword.errors import RequestError

# They would change the answer, unless they have a value listed here or an empty one.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": (),
    "best_of": (),
    "continue_final_message": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "include_stop_str_in_output": (),
    "modalities": (["text"],),
    "stop_token_ids": (),
    "suffix": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    "web_search_options": (),
}
_VLLM_NAMES = {"json": "schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_ANY_OBJECT = {"type": "object"}


def refuse(name: str, remedy: str = "Leave it out.") -> NoReturn:
    raise RequestError(f"{name} is not supported. {remedy}", name, "unsupported_parameter")


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    moot = {
        "best_of": values.get("best_of") in (1, values.get("n")),
        "functions": values.get("function_call") == "none",
    }
    for name, harmless in _UNSUPPORTED.items():
        if values.get(name) and values[name] not in harmless and not moot.get(name):
            refuse(name)
    if values.get("add_generation_prompt") is False:
        refuse("add_generation_prompt", "Put it in chat_template_kwargs.")


def read_constraint(values: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """As a field of SamplingParams, and the name that it had in the request."""
    found = [
        (f"guided_{theirs}", ours, values[f"guided_{theirs}"])
        for theirs, ours in _VLLM_NAMES.items()
        if values.get(f"guided_{theirs}") is not None
    ]
    if (schema := _format_schema(values.get("response_format"))) is not None:
        found.append(("response_format", "schema", schema))
    outputs, name = values.get("structured_outputs") or {}, "structured_outputs"
    if not isinstance(outputs, Mapping) or outputs.get("structural_tag"):
        raise RequestError(f"{name} takes json, json_object, regex, choice or grammar.", name)
    found += [(name, v, outputs[k]) for k, v in _VLLM_NAMES.items() if outputs.get(k) is not None]
    found += [(name, "schema", _ANY_OBJECT)] if outputs.get("json_object") else []
    if len(found) > 1:
        name = found[1][0]
        raise RequestError(f"{found[0][0]} and {name} are two constraints. Give one.", name)
    return ({found[0][1]: found[0][2]}, found[0][0]) if found else ({}, None)


def _format_schema(given: object) -> object:
    kind = given.get("type", "") if isinstance(given, Mapping) and given else given or None
    if kind in (None, "text"):
        return None
    if isinstance(given, Mapping) and kind in ("json_object", "json_schema"):
        inner = given.get("json_schema")
        schema = (inner if isinstance(inner, Mapping) else given).get("schema")
        if schema is not None or kind == "json_object":
            return _ANY_OBJECT if schema is None else schema
    raise RequestError(
        "response_format must be text, json_object, or json_schema with a schema.",
        "response_format",
    )

"""Fields of OpenAI and vLLM requests that we cannot honour, and must not silently ignore."""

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
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "stop_token_ids": (),
    "structured_outputs": (),
    "suffix": (),
    "tool_choice": ("none", "auto"),
    "tools": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    "web_search_options": (),
}


def refuse(name: str, remedy: str = "Leave it out.") -> NoReturn:
    raise RequestError(f"{name} is not supported. {remedy}", name, "unsupported_parameter")


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    moot = {
        "best_of": values.get("best_of") in (1, values.get("n")),
        "tools": values.get("tool_choice") == "none",
        "functions": values.get("function_call") == "none",
    }
    for name, harmless in _UNSUPPORTED.items():
        if values.get(name) and values[name] not in harmless and not moot.get(name):
            refuse(name)
    if values.get("add_generation_prompt") is False:
        refuse("add_generation_prompt", "Put it in chat_template_kwargs.")

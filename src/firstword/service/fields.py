"""Fields of OpenAI, vLLM and llama.cpp requests that we spell otherwise, or cannot honour."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from firstword.errors import RequestError
from firstword.request import check_number

# They would change the answer, unless they have a value listed here or an empty one.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": (),
    "best_of": (),
    "function_call": ("none", "auto"),
    "functions": (),
    "include_stop_str_in_output": (),
    "modalities": (["text"],),
    "truncate_prompt_tokens": (),
    "use_beam_search": (),
    "web_search_options": (),
}
_VLLM_NAMES = {"json": "schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_ANY_OBJECT = {"type": "object"}
_NO_LIMIT, _MOST_TOKENS = -1, 2**63 - 1

LLAMA_CPP_CONSTRAINTS = {"grammar": "grammar", "json_schema": "schema"}
# Each maps to our name for it, and to the arguments with which `check_number` checks it.
_LLAMA_CPP_NAMES = {
    "n_predict": ("max_tokens", (True, _NO_LIMIT, _MOST_TOKENS)),
    "repeat_penalty": ("repetition_penalty", (False, 0.001, 100)),
    "reasoning_budget_tokens": ("reasoning_budget", (True, _NO_LIMIT, _MOST_TOKENS)),
    "thinking_budget_tokens": ("reasoning_budget", (True, _NO_LIMIT, _MOST_TOKENS)),
}
# These are settings of llama.cpp that we lack, each with a test of whether a number switches it on.
_LLAMA_CPP_SWITCHES: dict[str, Callable[[float], bool]] = {
    "adaptive_target": lambda value: value >= 0,
    "dry_multiplier": lambda value: value != 0,
    "dynatemp_range": lambda value: value > 0,
    "grammar_lazy": lambda value: value != 0,
    "min_keep": lambda value: value > 1,
    "mirostat": lambda value: value != 0,
    "n_cmpl": lambda value: value != 1,
    "n_probs": lambda value: value > 0,
    "tfs_z": lambda value: value < 1,
    "top_n_sigma": lambda value: value > 0,
    "typical_p": lambda value: value < 1,
    "xtc_probability": lambda value: value > 0,
}
# A sampler that llama.cpp's `samplers` leaves out is off, which these values express.
_SAMPLERS_OFF = {"top_k": 0, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}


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
    opens_turn, continues = map(values.get, ("add_generation_prompt", "continue_final_message"))
    if opens_turn is False and not continues:
        refuse("add_generation_prompt", "Set continue_final_message, or use chat_template_kwargs.")
    if opens_turn and continues:
        name = "continue_final_message"
        raise RequestError(f"{name} needs add_generation_prompt to be false or left out.", name)


def respell(values: Mapping[str, Any], is_chat: bool) -> dict[str, Any]:
    """Replaces the values that mean something else to a client than to SamplingParams."""
    ours = dict(values)
    if ours.get("max_tokens") == _NO_LIMIT:
        # Without a limit, a chat runs to the end of the context, but a plain prompt does not.
        ours["max_tokens"] = None if is_chat else _MOST_TOKENS
    if ours.get("reasoning_budget") == _NO_LIMIT:
        ours["reasoning_budget"] = None
    if ours.get("suffix") == "":  # some clients send it with every completion
        ours["suffix"] = None
    return ours


def read_llama_cpp(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of SamplingParams that llama.cpp's settings ask for, or refuses them.

    It is for HTTP bodies only. In a batch row, a column with one of these names is the user's data.
    """
    _refuse_llama_cpp_switches(values)
    found: dict[str, Any] = {}
    for theirs, (ours, limits) in _LLAMA_CPP_NAMES.items():
        if values.get(theirs) is not None and values.get(ours) is None:
            check_number(values[theirs], theirs, *limits)
            found[ours] = values[theirs]
    if found.get("repetition_penalty", 1) != 1 and values.get("repeat_last_n") not in (None, -1):
        refuse("repeat_last_n", "The penalty covers the whole text. Leave it out, or send -1.")
    if (samplers := values.get("samplers")) is not None:
        if not isinstance(samplers, list):
            raise RequestError("samplers must be a list of names.", "samplers")
        found |= {name: off for name, off in _SAMPLERS_OFF.items() if name not in samplers}
        if "infill" in samplers:  # it keeps only very likely tokens, so greedy is the nearest
            found["temperature"] = 0.0
    return found


def _refuse_llama_cpp_switches(values: Mapping[str, Any]) -> None:
    for name, is_on in _LLAMA_CPP_SWITCHES.items():
        value = values.get(name)
        if value is not None and (not isinstance(value, int | float) or is_on(value)):
            refuse(name)
    adapters = values.get("lora") or []
    if not isinstance(adapters, list) or not all(
        isinstance(adapter, dict) and adapter.get("scale") == 0 for adapter in adapters
    ):
        refuse("lora")


def read_constraint(
    values: Mapping[str, Any], more_names: Mapping[str, str] | None = None
) -> tuple[dict[str, Any], str | None]:
    """Returns any constraint as a field of SamplingParams, and the name that the request used.

    `more_names` maps further fields of the request to the constraints that they stand for.
    """
    found = [
        (f"guided_{theirs}", ours, values[f"guided_{theirs}"])
        for theirs, ours in _VLLM_NAMES.items()
        if values.get(f"guided_{theirs}") is not None
    ]
    for theirs, ours in (more_names or {}).items():
        if values.get(theirs) not in (None, ""):
            found.append((theirs, ours, values[theirs]))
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

"""The request body of the Messages API, and its translation into a chat and SamplingParams."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from firstword.errors import RequestError
from firstword.request import SamplingParams
from firstword.server.apis.anthropic.conversation import as_messages, is_prefilled
from firstword.server.bodies import MAX_CHAT_BYTES, Body
from firstword.server.json_text import Json
from firstword.text.messages import MAX_MESSAGES
from firstword.text.prompts import Chat


class Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class OutputConfig(BaseModel):
    effort: str | None = None
    format: dict[str, Any] | None = None


class MessagesBody(Body):
    most_bytes = MAX_CHAT_BYTES

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | list[dict[str, Any]] | None = None
    stream: bool | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: dict[str, Any] | None = None  # what output_config.format was called in its beta

    # Anthropic's API lacks these. They mean what they do in a chat completion.
    seed: int | None = None
    cache_salt: str | None = None
    priority: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def translate(self) -> tuple[Chat, SamplingParams]:
        self._refuse_stored_state()
        messages = as_messages(self.system, self.messages)
        same = MessagesBody.model_fields.keys() & SamplingParams.__dataclass_fields__.keys()
        given = {name: getattr(self, name) for name in same}
        params = SamplingParams(
            **given | self._tool_settings() | self._reasoning_settings(),
            stop=self.stop_sequences or (),
            schema=self._schema(),
            continue_final_message=is_prefilled(messages),
        )
        return Chat(messages), params

    def _refuse_stored_state(self) -> None:
        """A request that continues a thread holds only its new messages, so it cannot be answered.

        Anthropic's clients know this code, and then send the whole conversation.
        """
        thread = (self.model_extra or {}).get("thread")
        if isinstance(thread, dict) and thread.get("type") != "create":
            problem = "No thread is stored. Send the whole conversation as messages."
            raise RequestError(problem, "thread", "thread_not_found")

    def _tool_settings(self) -> dict[str, Any]:
        # A tool of any other type runs on Anthropic's servers, or has a schema only they know.
        own = [tool for tool in self.tools or () if tool.get("type") in (None, "custom")]
        choice = self.tool_choice or ToolChoice(type="auto")
        modes = {"any": "required", "tool": {"type": "function", "name": choice.name}}
        return {
            "tools": list(map(_as_function, own)),
            "tool_choice": modes.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }

    def _reasoning_settings(self) -> dict[str, Any]:
        effort = self.output_config.effort if self.output_config else None
        if self.thinking is None or self.thinking.type == "between_tools":
            return {"reasoning_effort": effort}
        if self.thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        # Some level must be named, or a model that thinks only when asked to would not.
        budget = self.thinking.budget_tokens
        return {"reasoning_effort": effort or "medium", "reasoning_budget": budget}

    def _schema(self) -> Json | None:
        given = (self.output_config and self.output_config.format) or self.output_format
        if not given:
            return None
        schema = given.get("schema")
        if given.get("type") != "json_schema" or not isinstance(schema, dict):
            name = "output_config.format"
            raise RequestError(f"{name} must have the type json_schema, and a schema.", name)
        return schema


def _as_function(tool: Json) -> Json:
    function = {key: tool.get(key) for key in ("name", "description", "strict")}
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}

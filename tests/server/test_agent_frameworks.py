"""Agents built with unmodified clients, on a scripted model and on a real one."""

import asyncio

import anthropic
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from support.checkpoints import GRANITES
from support.serving import serving

MODELS = {"chat": OpenAIChatModel, "responses": OpenAIResponsesModel, "messages": AnthropicModel}
QUESTION = "What is the weather in Oslo?"
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def run_agent(server, api, streamed, on_call=lambda: None):
    """Returns the cities that pydantic-ai looked up, its answer and its usage."""
    provider = AnthropicProvider if api == "messages" else OpenAIProvider
    url = server.url if api == "messages" else f"{server.url}/v1"
    agent, cities = Agent(MODELS[api]("any", provider=provider(base_url=url, api_key="-"))), []

    @agent.tool_plain
    def weather(city: str) -> str:
        """Looks up the weather in a city."""
        cities.append(city)
        on_call()
        return "It is snowing."

    async def run():
        async with agent:
            if not streamed:
                result = await agent.run(QUESTION)
                return result.output, result.usage
            async with agent.run_stream(QUESTION) as stream:
                return await stream.get_output(), stream.usage

    return cities, *asyncio.run(run())


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", MODELS)
def test_pydantic_ai_finishes_two_rounds(stage, say, prepared, api, streamed):
    say(f"<think>Hm.</think>{CALL}")
    cities, output, usage = run_agent(stage, api, streamed, on_call=lambda: say("Snow."))
    assert (cities, output, usage.requests) == (["Oslo"], "Snow.", 2)
    assert "<think>Hm.</think><tool_call>" in prepared[1].text
    assert usage.input_tokens == sum(len(stage.service.tokenizer.encode(p.text)) for p in prepared)
    assert 0 < usage.cache_read_tokens < usage.input_tokens


@pytest.fixture(scope="module")
def granite():
    with serving(GRANITES[0], max_context=1024, threads=1) as server:
        # The clients name no temperature, and the test must not depend on luck.
        server.service.defaults.sampling["temperature"] = 0.0
        yield server


@pytest.mark.slow
def test_a_real_model_answers_alike_through_each_api(granite):
    runs = [run_agent(granite, api, streamed) for api in MODELS for streamed in (False, True)]
    assert all(cities == ["Oslo"] and "snow" in output for cities, output, _ in runs)
    assert (
        len({(output, usage.input_tokens, usage.output_tokens) for _, output, usage in runs}) == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_anthropics_tool_runner_with_a_real_model(granite, streamed):
    cities = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks up the weather in a city."""
        cities.append(city)
        return "It is snowing."

    runner = anthropic.Anthropic(base_url=granite.url, api_key="-").beta.messages.tool_runner(
        model="any",
        max_tokens=100,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[weather],
        stream=streamed,
    )
    answer = runner.until_done()
    assert (cities, answer.stop_reason) == (["Oslo"], "end_turn")
    assert "snow" in answer.content[0].text


@pytest.mark.slow
def test_a_real_model_fills_in_the_middle(granite):
    prefix, suffix = "def add(a, b):\n    return", "\n\n\nassert add(1, 2) == 3\n"
    assert granite.complete(prefix, suffix=suffix).choices[0].text.startswith(" a + b")

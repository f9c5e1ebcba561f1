"""Requests for a model with tools. They are model-written, and no answer is labelled as right.

An answer is judged only against what the same model writes without a grammar.
"""

import json
import re
from typing import NamedTuple

import jsonschema

from firstword import SamplingParams

TEXT, WHOLE, FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}


def fields(required="", **properties):
    """Lists the properties alphabetically, as MCP servers do, and not as a model would."""
    listed = dict(sorted(properties.items()))
    return {"type": "object", "properties": listed, "required": required.split()}


def tool(name, about, required="", **properties):
    function = {"name": name, "description": about, "parameters": fields(required, **properties)}
    return {"type": "function", "function": function}


def many(item):
    return {"type": "array", "items": item}


def one_of(words):
    return {"type": "string", "enum": words.split()}


FILES = [
    tool("read_file", "Reads a file.", "path", path=TEXT, start_line=WHOLE, end_line=WHOLE),
    tool("write_file", "Writes a file.", "path content", path=TEXT, content=TEXT, append=FLAG),
    tool("grep", "Searches files.", "pattern", pattern=TEXT, folder=TEXT, ignore_case=FLAG),
]
TRAVEL = [
    tool(
        "weather",
        "Gives a forecast.",
        "city",
        city=TEXT,
        unit=one_of("celsius fahrenheit"),
        days=WHOLE | {"minimum": 1, "maximum": 14},
    ),
    tool(
        "flights",
        "Finds flights.",
        "origin destination",
        origin=TEXT,
        destination=TEXT,
        date=TEXT | {"format": "date"},
        max_price={"anyOf": [{"type": "number"}, {"type": "null"}]},
    ),
    tool("now", "Gives the time."),
]
OFFICE = [
    tool(
        "mail",
        "Sends an email.",
        "to subject",
        to=many(TEXT),
        subject=TEXT,
        body=TEXT,
        cc=many(TEXT),
    ),
    tool(
        "event",
        "Adds an event to the calendar.",
        "title",
        title=TEXT,
        when=fields("start", start=TEXT, end=TEXT),
        guests=many(fields("name", name=TEXT, email=TEXT)),
    ),
]
SHOP = [
    tool(
        "order",
        "Orders products.",
        "items",
        items=many(fields("product quantity", product=TEXT, quantity=WHOLE, colour=TEXT)),
        express=FLAG,
    ),
    tool(
        "convert",
        "Converts money.",
        "value source target",
        value={"type": "number"},
        source=TEXT,
        target=TEXT,
    ),
    tool(
        "tag",
        "Sets labels.",
        "sku labels",
        sku=TEXT | {"pattern": "^[A-Z][0-9]+$"},
        labels={"type": "object"},
    ),
]
_REQUESTS = [
    (
        FILES,
        """Show lines 10 to 20 of main.py.
        Read setup.cfg.
        Read app.js, starting at line 100 and ending at line 140.
        Read the first 5 lines of README.md and of LICENSE.
        Write "hello world" to notes.txt.
        Append the line done to log.txt.
        Write a Python function that adds two numbers to add.py.
        Save the JSON {"a": [1, 2]} as data.json.
        Search for TODO in src, ignoring case.
        Find the regular expression \\d+\\.\\d+ in the docs folder.
        Write "Grüße aus Köln 🙂" to gruß.txt.
        Read C:\\Users\\me\\todo.txt from line 3.
        First say what you will do, then read a.py, b.py and c.py.
        Read x.py, and after the call tell me that you are waiting.
        What is a file system?
        Thanks, that is all.""",
    ),
    (
        TRAVEL,
        """What is the weather in Oslo?
        Give me 3 days of weather for Rome in celsius.
        In fahrenheit, how warm is Boston for the next 5 days?
        Compare the weather in Paris, Lyon and Nice.
        Wie wird das Wetter in Zürich?
        東京の天気は?
        Give me the forecast for Lima for 30 days.
        What time is it?
        Find flights from Berlin to Madrid on 2027-03-04.
        Find a flight from JFK to LAX for under 250.50 dollars.
        I need a flight from Dublin to Porto, and the weather there.
        Tell me the time, and the weather in Cairo.
        Explain your plan in one sentence, then check the weather in Quito.
        Check the weather in Perth. Afterwards, wish me a good trip.
        Book me a flight.
        Tell me a short joke.""",
    ),
    (
        OFFICE,
        """Email ann@example.com with the subject Lunch.
        Email a@example.com and b@example.com, subject Plan, and say that it is ready.
        Send "See you at 5" to joe@example.com, subject Today, with a copy to kim@example.com.
        Send two separate emails with the subject Hi, to x@example.com and to y@example.com.
        Email pat@example.com a poem of two lines, subject Poem.
        Mail lee@example.com, subject He said "no", body It's over.
        Add an event called Dentist.
        Add Standup from 09:00 to 09:15.
        Schedule Review at 14:00 with Ann (ann@example.com) and Bo.
        Add two events: Gym at 07:00, and Dinner from 19:00 to 21:00.
        Add an event Launch at noon, and email team@example.com about it.
        Ajoute un événement Déjeuner à 12:30 avec Zoé.
        Greet me, and then add an event Yoga at 18:00.
        What can you do for me?""",
    ),
    (
        SHOP,
        """Order 3 pens.
        Order 2 red mugs and 5 blue plates.
        Order one lamp, with express delivery.
        Order 12 eggs, 1 loaf and 6 apples, not express.
        Convert 100 USD to EUR.
        How much is 0.75 GBP in JPY?
        Convert 1250000 KRW to USD and to CHF.
        Convert -20.5 EUR to SEK.
        Label product A17 with size large and season winter.
        Set the labels of B2 to sale true and discount 15.
        Give the product c-9 the label new.
        Order 4 chairs, and convert 80 EUR to DKK.
        Say which tool you will use, and order 7 candles.
        What is 2 plus 2?""",
    ),
]
TASKS = [(tools, line.strip()) for tools, lines in _REQUESTS for line in lines.splitlines()]
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Outcome(NamedTuple):
    request: str
    free_text: str  # what the model writes without a grammar
    free_calls: list | None  # None if that answer is not valid
    is_unchanged: bool  # the served answer has the same tokens
    served: object
    served_calls: list | None  # None if a call breaks its schema


def _checked(calls, tools):
    """An argument that a function does not declare makes a call invalid."""
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    checker = jsonschema.FormatChecker(["date"])
    try:
        for name, arguments in calls:
            jsonschema.validate(arguments, _closed(schemas[name]), format_checker=checker)
    except (KeyError, jsonschema.ValidationError):
        return None
    return calls


def _closed(schema):
    if not isinstance(schema, dict):
        return schema
    inner = {key: _closed(value) for key, value in schema.items()}
    return inner | {"additionalProperties": False} if "properties" in schema else inner


def _calls_in(text, tools):
    """Reads Hermes's calls without the product's parser."""
    answer = text.rpartition("</think>")[2]
    try:
        found = [json.loads(each) for each in _CALL.findall(answer)]
        calls = [(call["name"], call["arguments"]) for call in found]
    except (ValueError, KeyError, TypeError):
        return None
    return _checked(calls, tools) if len(calls) == answer.count("<tool_call>") else None


def run_tasks(llm, tasks, max_tokens=160, **settings):
    """Answers each task with its tools, and then from the same prompt without any grammar."""
    greedy = {"temperature": 0, "max_tokens": max_tokens}
    chats = [[{"role": "user", "content": request}] for _, request in tasks]
    served = llm.generate(chats, [SamplingParams(tools=t, **greedy, **settings) for t, _ in tasks])
    free = llm.generate([result.prompt_token_ids for result in served], SamplingParams(**greedy))
    outcomes = []
    for (tools, request), ours, theirs in zip(tasks, served, free, strict=True):
        text = llm._service.tokenizer.decode(theirs.token_ids)
        whole = ours.tool_calls[:-1] if ours.finish_reason == "length" else ours.tool_calls
        calls = _checked([(call.name, json.loads(call.arguments)) for call in whole], tools)
        is_same = ours.token_ids == theirs.token_ids
        outcomes.append(Outcome(request, text, _calls_in(text, tools), is_same, ours, calls))
    return outcomes

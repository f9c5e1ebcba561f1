"""Sends random orders of roles through real chat templates: none may be refused, and no text lost.

python benchmarks/roles.py LLAMA_CPP_SOURCE/models/templates [MORE_FOLDERS...]
"""

import random
import sys
import tempfile
from pathlib import Path

from dialects import PLAIN, TEMPLATES, find_templates

from firstword import LLM, RequestError, SamplingParams
from firstword.text.prompts import Chat, PromptBuilder
from firstword.text.template import ChatTemplate
from support.acting import ALL_MARKERS, save_byte_actor
from support.chats import KINDS, chat_of, texts_of

CHATS = 60


def faults_of(builder: PromptBuilder, needs_tools: bool) -> list[str]:
    rng, faults = random.Random(0), []
    for index in range(CHATS):
        chat = chat_of(kinds := rng.choices(KINDS, k=rng.randint(1, 7)))
        try:
            ids, _ = builder.encode(
                Chat(chat), SamplingParams(tools=[PLAIN] * (needs_tools or index % 2))
            )
        except RequestError as error:
            faults.append(f"{kinds}: {error}")
            continue
        prompt = builder.tokenizer.decode(ids)
        faults += [f"{kinds}: {text} is lost" for text in texts_of(chat) if text not in prompt]
    return faults


def main() -> bool:
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(save_byte_actor(Path(folder), ALL_MARKERS)) as llm,
    ):
        tokenizer = llm._service.tokenizer
    templates, counts = find_templates(sys.argv[1:]), []
    for name in (name for names in TEMPLATES.values() for name in names.split()):
        if name in templates:
            template = ChatTemplate(templates[name], name)
            builder = PromptBuilder(tokenizer, template, vocab_size=320, max_context=10**5)
            faults = faults_of(builder, needs_tools=name.endswith("tool_use"))
            print(f"{name}: {len(faults)} faults", *faults[:2], sep="\n  ", flush=True)
            counts.append(len(faults))
    print(f"{counts.count(0)} of {len(counts)} templates took all {CHATS} chats whole.")
    return not any(counts)


if __name__ == "__main__":
    sys.exit(not main())

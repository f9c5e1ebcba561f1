"""Checks each dialect against the real chat templates in llama.cpp's source.

    python benchmarks/dialects.py LLAMA_CPP_SOURCE

A template writes some calls, through transformers. Our grammar must let a model write exactly that,
and our parser must read the same calls back.
"""

import json
import sys
import tempfile
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from firstword import LLM, SamplingParams

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.acting import ARGUMENTS, TOOLS, save_actor, saying

TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen-QwQ-32B": "Hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "Qwen3-Coder": "QwenXML",
    "Qwen3.5-4B": "QwenXML",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama3",
    "meta-llama-Llama-3.2-3B-Instruct": "Llama3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "google-gemma-4-31B-it": "Gemma",
    # These know no dialect of ours, and are taught.
    "google-gemma-2-2b-it": None,
    "microsoft-Phi-3.5-mini-instruct": None,
    "HuggingFaceTB-SmolLM3-3B": None,
    "ibm-granite-granite-3.3-2B-Instruct": None,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": None,
}
USER = {"role": "user", "content": "Plan a trip."}
# The Hermes template cannot show a parameter that is an array or has no type.
PLAIN = {"type": "function", "function": TOOLS[0]["function"] | {"parameters": {"properties": {}}}}
PLAIN["function"]["parameters"]["additionalProperties"] = True
ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|end_of_text|>", "<|tool_response>")


def as_the_template_writes(template: str, calls: list[tuple[str, object]], opener: str) -> str:
    listed = [
        {"id": f"a1b2c3d4{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    chat = [USER, {"role": "assistant", "content": "", "tool_calls": listed}]
    text = render_jinja_template([chat], [PLAIN], chat_template=template, eos_token="</s>")[0][0]
    text = text.rpartition(USER["content"])[2]
    text = text[text.index(opener if opener in text else '{"name"') :]
    return min((text.partition(end)[0] for end in ENDS), key=len).rstrip()


def check(actor: Path, path: Path, expected: str | None) -> bool:
    tools = [PLAIN, TOOLS[1]] if path.name.startswith("Nous") else TOOLS
    with LLM(actor, chat_template=path) as llm:
        conversation = llm._service.prompts._conversation
        own, dialect = conversation._native_dialect, conversation.dialect
        calls = [("trip", ARGUMENTS), ("now", {})][: 1 + dialect.parallel]
        objects = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
        text = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
        if own:
            text = as_the_template_writes(path.read_text(), calls, own.opener)
        params = SamplingParams(
            tools=tools, tool_choice="required", reasoning_effort="none", max_tokens=600
        )
        with saying(llm._service.tokenizer, text) as script:
            result = llm.chat([USER], params)
        made = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in result.tool_calls
        ]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "R3SULT"} for c in made]
        chat = [USER, {"role": "assistant", "tool_calls": made}, *results]
        again = llm.chat(chat, SamplingParams(tools=tools, max_tokens=0)).prompt_token_ids
        prompt = llm._service.tokenizer.decode(again)
    checks = {
        "detected": (own and type(own).__name__) == expected,
        "allowed": result.token_ids[: len(script)] == script,
        "read": [(c.name, json.loads(c.arguments)) for c in result.tool_calls] == calls,
        "replayed": prompt.count("R3SULT") == len(calls)
        and "Plans." in prompt
        and "a,b]" in prompt,
    }
    failed = [f"not {name}" for name, passed in checks.items() if not passed]
    print(f"{path.stem}: {expected or 'taught'}", *failed, *[ascii(text)] * bool(failed))
    return not failed


if __name__ == "__main__":
    results = []
    for control in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            actor = save_actor(Path(folder), control)
            for name, expected in TEMPLATES.items():
                path = Path(sys.argv[1], f"models/templates/{name}.jinja")
                results.append(check(actor, path, expected))
    sys.exit(not all(results))

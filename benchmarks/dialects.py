"""Checks each dialect against real chat templates.

    python benchmarks/dialects.py LLAMA_CPP_SOURCE/models/templates TRL/chat_templates MODEL...

Each argument is a folder of templates, or the folder of a model. TRL is the `trl` package.
A template writes some calls, through transformers. Our grammar must let a model write exactly that,
and our parser must read the same calls back. The next prompt must then hold them as they were
written. Every check runs with the markers as control tokens, as other added tokens and as text.

If `openai_harmony` is installed, gpt-oss's format is also compared with that library.
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from firstword import LLM, SamplingParams
from firstword.text.messages import map_strings

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.acting import ALL_MARKERS, ARGUMENTS, TOOLS, save_byte_actor, saying

TAUGHT = "taught"  # the template knows no dialect of ours
TEMPLATES = {
    "Hermes": """Qwen-Qwen2.5-7B-Instruct Qwen-Qwen3-0.6B Qwen-QwQ-32B qwen3_instruct_2507
        qwen3_thinking_2507 qwen3_vl NousResearch-Hermes-3-Llama-3.1-8B-tool_use
        ibm-granite-granite-4.0 ibm-granite-granite-4.1 granite-4.0-350m""",
    "QwenXML": """Qwen3-Coder Qwen3.5-4B qwen3_coder_next NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
        nemotron_3_nano nemotron_3_super LFM3""",
    "GLM": "glm4moe GLM-4.6 GLM-4.7-Flash glm4_7",
    "Llama3": """meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct
        meta-llama-Llama-3.3-70B-Instruct""",
    "Mistral": """mistralai-Mistral-Nemo-Instruct-2407 Mistral-Small-3.2-24B-Instruct-2506
        mistralai-Ministral-3-14B-Reasoning-2512 unsloth-mistral-Devstral-Small-2507""",
    "Gemma": "google-gemma-4-31B-it",
    "Granite3": "granite-3.1-1b-a400m-instruct ibm-granite-granite-3.3-2B-Instruct",
    "Nemotron": "NVIDIA-Nemotron-Nano-v2",
    "Harmony": "openai-gpt-oss-120b gptoss",
    "LFM2": """LFM2-8B-A1B lfm2 lfm2_v2 lfm2_v3 LFM2.5-Instruct LFM2.5-8B-A1B lfm2_2_5 lfm2_2_5_v3
        lfm2_2_5_v4""",
    "OLMo3": "olmo3_instruct olmo3_instruct_v3 olmo3_think",
    "DeepSeek": """deepseekv3 deepseekv3_v2 deepseekv3_v3 deepseekv3_v4 deepseekv3_v5 deepseekv3_v6
        deepseek-ai-DeepSeek-V3.1""",
    "Kimi": "moonshotai-Kimi-K2",
    TAUGHT: """google-gemma-2-2b-it microsoft-Phi-3.5-mini-instruct HuggingFaceTB-SmolLM3-3B
        OLMo-2-0425-1B-Instruct deepseek-ai-DeepSeek-R1-Distill-Qwen-32B""",
}
# These put a string between quotes without escaping it, so not every string can be read back.
UNESCAPED = ("LFM2.5-8B-A1B", "lfm2_2_5")
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Plan a trip."}
THOUGHT = "I ponder."
# The Hermes template cannot show a parameter that is an array or has no type.
PLAIN = {"type": "function", "function": TOOLS[0]["function"] | {"parameters": {"properties": {}}}}
PLAIN["function"]["parameters"]["additionalProperties"] = True
ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|end_of_text|>", "<|tool_response>", "<|call|>")
ENDS += ("<|observation|>", "\n<SPECIAL_12>", "<\uff5cend\u2581of")


def find_templates(folders: list[str]) -> dict[str, str]:
    found = {}
    for folder in map(Path, folders):
        if (config := folder / "tokenizer_config.json").exists():
            own = json.loads(config.read_text()).get("chat_template")
            name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name
            found[name.rpartition("--")[2]] = own or (folder / "chat_template.jinja").read_text()
        else:
            found |= {path.stem: path.read_text() for path in folder.glob("*.jinja")}
    return found


def round_of(calls: list[tuple[str, object]], **fields: object) -> list[dict]:
    listed = [
        {"id": f"a1b2c3d4{i}", "type": "function", "function": {"name": name, "arguments": values}}
        for i, (name, values) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "R3SULT"} for c in listed]
    return [USER, {"role": "assistant", "content": "", "tool_calls": listed, **fields}, *results]


def as_the_template_writes(template: str, calls: list[tuple[str, object]], opener: str) -> str:
    """Returns an empty string if the template leaves calls out."""
    as_text = [(name, json.dumps(values, ensure_ascii=False)) for name, values in calls]
    for chat in round_of(calls), round_of(as_text), round_of(as_text, content=None):
        try:
            [text], _ = render_jinja_template(
                [chat], [PLAIN], chat_template=template, bos_token="<s>", eos_token="</s>"
            )
        except (TypeError, jinja2.TemplateError):
            continue
        text = text.rpartition(USER["content"])[2]
        if "a,b]" in text:
            text = text[text.index(opener if opener in text else '{"name"') :]
            return min((text.partition(end)[0] for end in ENDS), key=len)
    return ""


def prompt_of(llm: LLM, chat: list[dict], **settings: object) -> str:
    ids = llm.chat(chat, SamplingParams(max_tokens=0, **settings)).prompt_token_ids
    return llm._service.tokenizer.decode(ids)


def check(llm: LLM, name: str, template: str, expected: str) -> bool:
    tools = [PLAIN, TOOLS[1]] if name.startswith("Nous") else TOOLS
    conversation = llm._service.prompts._conversation
    own, dialect, thinking = (
        conversation._native_dialect,
        conversation.dialect,
        conversation._thinking,
    )
    arguments = ARGUMENTS | ({"city": 'Tromsø "N"\n{a}'} if name in UNESCAPED else {})
    calls = [("trip", arguments), ("now", {})][: 1 + dialect.parallel]
    notes = []
    if not own:
        objects = (json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls)
        written = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
    elif not (written := as_the_template_writes(template, calls, own.opener)):
        written = map_strings(own.write(calls), str)
        notes.append("(it writes no calls)")
    text, thought = written, ""
    first = prompt_of(llm, [USER], tools=tools, reasoning_effort="high")
    if expected == "Harmony":
        text, thought = f"{thinking.opener}{THOUGHT}<|end|><|start|>assistant {text}", THOUGHT
    elif thinking and not first.rstrip().endswith(thinking.closer):
        opened = first.rstrip().endswith(thinking.opener)
        opener = "" if opened else f"{thinking.lead}{thinking.opener}{thinking.label}\n"
        text, thought = f"{opener}{THOUGHT}{thinking.closer}{text}", THOUGHT
    checks = {"detected": (type(own).__name__ if own else TAUGHT) == expected}
    for choice in ("auto", "required"):
        params = SamplingParams(
            tools=tools, tool_choice=choice, reasoning_effort="high", max_tokens=800
        )
        with saying(llm._service.tokenizer, text) as script:
            result = llm.chat([USER], params)
        made = [(call.name, call.arguments) for call in result.tool_calls]
        checks[f"allowed under {choice}"] = result.token_ids in (script, [*script, 2])
        checks[f"read under {choice}"] = (result.reasoning, result.text) == (thought, "") and [
            (tool, json.loads(values)) for tool, values in made
        ] == calls
    prompt = prompt_of(llm, [SYSTEM, *round_of(made, reasoning_content=THOUGHT)], tools=tools)
    checks["replayed"] = written in prompt and prompt.count("R3SULT") == len(calls)
    checks["shown its tools"] = "Plans." in prompt
    notes += ["(reasoning is given back)"] * (THOUGHT in prompt)
    failed = [f"NOT {what}" for what, passed in checks.items() if not passed]
    print(f"{name}: {expected}", *notes, *failed, *[ascii(text)] * bool(failed), flush=True)
    return not failed


def check_against_harmony(llm: LLM) -> bool:
    """We must read what OpenAI's library writes, and it must read what our grammar forces."""
    import openai_harmony as harmony

    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    tokenizer, assistant = llm._service.tokenizer, harmony.Role.ASSISTANT

    def message(channel: str, text: str) -> harmony.Message:
        return harmony.Message.from_role_and_content(assistant, text).with_channel(channel)

    def answer(*messages: harmony.Message) -> str:
        text = "".join(encoding.decode(encoding.render(each)) for each in messages)
        return text.removeprefix("<|start|>assistant").removesuffix("<|end|>")

    values = json.dumps(ARGUMENTS, ensure_ascii=False)
    thought, preamble = message("analysis", THOUGHT), message("commentary", "One moment.")
    checks = []
    for content_type in ("json", "<|constrain|>json"):
        call = message("commentary", values).with_recipient("functions.trip")
        with saying(tokenizer, answer(thought, preamble, call.with_content_type(content_type))):
            result = llm.chat([USER], SamplingParams(tools=TOOLS))
        made = [(call.name, call.arguments) for call in result.tool_calls]
        checks += [
            (result.reasoning, result.text, made) == (THOUGHT, "One moment.", [("trip", values)])
        ]
    with saying(tokenizer, answer(thought, message("final", "Go north."))):
        result = llm.chat([USER])
    checks += [(result.reasoning, result.text) == (THOUGHT, "Go north.")]
    chat = round_of(made, content="One moment.", reasoning_content=THOUGHT)
    checks += [answer(thought, preamble, call.with_content_type("json")) in prompt_of(llm, chat)]
    for seed in range(20):
        params = SamplingParams(
            tools=TOOLS, tool_choice="now", reasoning_effort="none", seed=seed, temperature=5
        )
        text = tokenizer.decode(llm.chat([USER], params).token_ids) + "<|call|>"
        tokens = encoding.encode(text, allowed_special="all")
        [read] = encoding.parse_messages_from_completion_tokens(tokens, assistant)
        checks += [(read.recipient, json.loads(read.content[0].text)) == ("functions.now", {})]
    print(f"openai_harmony: {sum(checks)} of {len(checks)} agree")
    return all(checks)


def main() -> bool:
    templates, results = find_templates(sys.argv[1:]), []
    wanted = {name: dialect for dialect, names in TEMPLATES.items() for name in names.split()}
    print("Not found:", ", ".join(name for name in wanted if name not in templates) or "none")
    for kind in ("control tokens", "added tokens", "text"):
        print(f"\nWith the markers as {kind}:")
        with tempfile.TemporaryDirectory() as folder:
            markers, path = [] if kind == "text" else ALL_MARKERS, Path(folder, "given.jinja")
            actor = save_byte_actor(Path(folder), markers, control=kind == "control tokens")
            for name in (name for name in wanted if name in templates):
                # Only their tokens tell DeepSeek's own models from those distilled from them.
                if ("Distill" in name and markers) or (wanted[name] == "DeepSeek" and not markers):
                    continue
                path.write_text(templates[name])
                with LLM(actor, chat_template=path, threads=1) as llm:
                    results.append(check(llm, name, templates[name], wanted[name]))
                    if name == "gptoss" and importlib.util.find_spec("openai_harmony"):
                        results.append(check_against_harmony(llm))
    return all(results)


if __name__ == "__main__":
    sys.exit(not main())

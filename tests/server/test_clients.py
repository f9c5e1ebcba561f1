"""Other people's programs, unmodified, against a local server."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from support.checkpoints import SMOL
from support.serving import serving

pytestmark = pytest.mark.slow

PROGRAMS = Path(sys.executable).parent
QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a cat"], "answer": 1},
    {"question": "Two plus two equals", "choices": ["four", "seventeen", "Zürich"], "answer": 0},
    {"question": "Bees make", "choices": ["steel", "cars and trucks", "honey"], "answer": 2},
    {"question": "The opposite of hot is", "choices": ["cold", "warm", "lukewarm"], "answer": 2},
]


class Pet(pydantic.BaseModel):
    """A pet."""

    kind: Literal["cat", "dog"]


@pytest.fixture(scope="module")
def server():
    with serving(SMOL, weights="full") as endpoint:
        yield endpoint


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(server, responses):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    address = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "any"}
    llm = ChatOpenAI(**address, temperature=0, max_tokens=40, use_responses_api=responses)
    expected = server.chat("Hi", temperature=0, max_tokens=40).choices[0].message.content
    assert llm.invoke("Hi").text == "".join(chunk.text for chunk in llm.stream("Hi")) == expected
    for method in ("json_schema", "function_calling"):
        assert isinstance(llm.with_structured_output(Pet, method=method).invoke("A cat."), Pet)
    asked = llm.bind_tools([Pet], tool_choice="Pet").invoke("A cat.")
    [call] = asked.tool_calls
    assert llm.invoke(
        [HumanMessage("A cat."), asked, ToolMessage("Saved.", tool_call_id=call["id"])]
    ).text


def test_lm_eval_scores_as_its_transformers_back_end_does(server, tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    files = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "d")}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    shared["doc_to_text"] = "{{question}}"
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        },
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{choices[answer]}}",
            "generation_kwargs": {"until": [".", "\n"], "do_sample": False, "max_gen_toks": 8},
        },
    }
    for name, own in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | own))

    def evaluate(model, arguments):
        command = [PROGRAMS / "lm_eval", "--model", model, "--model_args", arguments]
        command += ["--tasks", "choose,write", "--include_path", tmp_path, "--device", "cpu"]
        command += ["--log_samples", "--output_path", tmp_path / model]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        [results] = (tmp_path / model).rglob("results*.json")
        samples = [
            [json.loads(line)["filtered_resps"] for line in path.read_text().splitlines()]
            for path in sorted((tmp_path / model).rglob("samples*"))
        ]
        scores = [float(score) for question in samples[0] for score, _ in question]
        return json.loads(results.read_text())["results"], scores, samples[1]

    ours = evaluate(
        "local-completions", f"model={SMOL},base_url={server.url}/v1/completions,max_length=8192"
    )
    theirs = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert ours[0] == theirs[0] and ours[2] == theirs[2]
    assert ours[1] == pytest.approx(theirs[1], abs=0.01) and len(ours[1]) == 12

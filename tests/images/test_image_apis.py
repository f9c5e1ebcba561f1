"""Every API, through its own client, and the command line give an image's answer."""

import json
import subprocess

import anthropic
import numpy as np
import ollama
import openai
import pytest
from PIL import Image

from firstword import LLM, SamplingParams
from firstword.checkpoint import hub
from firstword.checkpoint.pretrained import Pretrained
from support.commands import FIRSTWORD, assert_short_error, firstword
from support.serving import serving
from support.vision import data_url, in_base64, noise, saved, user
from support.waiting import wait_until

PICTURE, OTHER = noise(48, 32), noise(20, 50, seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def folder(seeing):
    return seeing("qwen3_vl")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as endpoint:
        endpoint.anthropic = anthropic.Anthropic(base_url=endpoint.url, api_key="-", max_retries=0)
        endpoint.ollama = ollama.Client(endpoint.url)
        yield endpoint


@pytest.fixture(scope="module")
def expected(folder):
    with LLM(folder) as llm:
        result = llm.chat([user(PICTURE, OTHER, "what")], GREEDY)
        assert result.text != llm.chat([user(OTHER, PICTURE, "what")], GREEDY).text
    return result


def chat_with(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def block(image):
    source = {"type": "base64", "media_type": "image/png", "data": in_base64(image)}
    return {"type": "image", "source": source}


def test_chat_completions_and_tokenize(server, expected):
    parts = [{"type": "image_url", "image_url": {"url": data_url(x)}} for x in (PICTURE, OTHER)]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "what"}]}]
    reply = server.chat(messages, temperature=0, max_tokens=8)
    assert reply.choices[0].message.content == expected.text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    tokens = json.loads(server.fetch("/tokenize", {"messages": messages}).text)["tokens"]
    assert tokens == expected.prompt_token_ids


def test_responses(server, expected):
    parts = [{"type": "input_image", "image_url": data_url(x)} for x in (PICTURE, OTHER)]
    given = [{"role": "user", "content": [*parts, {"type": "input_text", "text": "what"}]}]
    reply = server.client.responses.create(
        model="a", input=given, temperature=0, max_output_tokens=8
    )
    assert reply.output_text == expected.text


def test_messages(server, expected):
    content = [block(PICTURE), block(OTHER), {"type": "text", "text": "what"}]
    asked = {"model": "a", "messages": [{"role": "user", "content": content}]}
    reply = server.anthropic.messages.create(**asked, max_tokens=8, extra_body={"temperature": 0})
    assert reply.content[0].text == expected.text
    counted = server.anthropic.messages.count_tokens(**asked)
    assert counted.input_tokens == len(expected.prompt_token_ids)


def test_a_tools_result_may_be_a_screenshot(server):
    def counts(image):
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [block(image)]}
        turns = zip(["user", "assistant", "user"], ["a", [call], [result]], strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        usage = server.anthropic.messages.create(model="a", messages=messages, max_tokens=1).usage
        items = [
            {"role": "user", "content": "a"},
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [{"type": "input_image", "image_url": data_url(image)}],
            },
        ]
        other = server.client.responses.create(model="a", input=items, max_output_tokens=1).usage
        return np.array([usage.input_tokens + usage.cache_read_input_tokens, other.input_tokens])

    assert (counts(noise(64, 64)) - counts(noise(32, 32))).tolist() == [64 - 16] * 2


def test_ollama(server, expected):
    images = [saved(PICTURE), saved(OTHER)]
    options = {"temperature": 0, "num_predict": 8}
    message = {"role": "user", "content": "what", "images": images}
    assert server.ollama.chat("a", [message], options=options).message.content == expected.text
    assert (
        server.ollama.generate("a", "what", images=images, options=options).response
        == expected.text
    )
    assert "vision" in server.ollama.show("a").capabilities


def test_ollama_drops_old_turns_by_their_images_tokens(server):
    turn = [{"role": "user", "content": "a", "images": [saved(noise(80, 80))]}]
    chat = [*turn, {"role": "assistant", "content": "b"}] * 15 + turn
    reply = server.ollama.chat("a", chat, options={"num_predict": 4})
    assert 800 < reply.prompt_eval_count <= 1020


def test_a_photo_may_be_larger_than_any_text(server):
    pixels = np.random.default_rng(0).integers(0, 256, (2000, 3000, 3), np.uint8)
    url = data_url(saved(Image.fromarray(pixels), "BMP"))
    assert (
        len(url) > 20 << 20 and server.chat(chat_with(url), max_tokens=1).usage.prompt_tokens > 90
    )


def test_the_server_opens_no_path_and_fetches_no_url(server, tmp_path):
    PICTURE.save(path := tmp_path / "secret.png")
    cases = {
        str(path): "opens none",
        f"file://{path}": "fetches none",
        f"{server.url}/health": "fetches none",
        data_url(saved(PICTURE)[:-900]): "damaged",
    }
    for url, words in cases.items():
        with pytest.raises(openai.BadRequestError, match=words):
            server.chat(chat_with(url), stream=True)
    for content in {"type": "image", "path": str(path)}, {"type": "image", "image": str(path)}:
        with pytest.raises(openai.BadRequestError, match="opens none"):
            server.chat([{"role": "user", "content": [content]}])
    linked = {"type": "image", "source": {"type": "url", "url": f"{server.url}/health"}}
    with pytest.raises(anthropic.BadRequestError, match="fetches none"):
        messages = [{"role": "user", "content": [linked]}]
        server.anthropic.messages.create(model="a", messages=messages, max_tokens=1)


def test_run_takes_files_and_piped_images(folder, expected, tmp_path):
    PICTURE.save(path := tmp_path / "picture.png")
    flags = ["--image", path, "--image", "-", "--temperature=0", "--max-tokens=8", "--json"]
    command = [*FIRSTWORD, "run", folder, "what", *flags]
    done = subprocess.run(command, input=saved(OTHER), capture_output=True, check=True)
    assert json.loads(done.stdout)["token_ids"] == expected.token_ids
    assert_short_error(firstword("run", folder, "a", "--image", "no.png"), "no.png", "No such file")
    assert_short_error(firstword("run", folder, "a", "--raw", "--image", path), "--raw")


def test_batch_rows_name_images_in_a_column_or_in_their_messages(folder, expected, tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    PICTURE.save(paths[0])
    OTHER.save(paths[1])
    (tmp_path / "rows.csv").write_text(f"id,photo\n1,{paths[0]}\n2,{tmp_path}/gone.png\n")
    row = {
        "messages": [
            {"role": "user", "content": "what", "images": [str(paths[0]), data_url(OTHER)]}
        ]
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))

    def run(name, *flags):
        files = "--input", tmp_path / name, "--output", tmp_path / f"{name}.out"
        return firstword("run", folder, *files, "--temperature=0", "--max-tokens=8", *flags)

    def results(name):
        return list(map(json.loads, (tmp_path / f"{name}.out").read_text().splitlines()))

    flags = "--template", "what", "--image", "{photo}", "--image", paths[1]
    run("rows.csv", *flags)
    run("rows.jsonl")
    answered, failed = results("rows.csv")
    assert answered["token_ids"] == results("rows.jsonl")[0]["token_ids"] == expected.token_ids
    assert "gone.png" in str(failed["error"])
    assert_short_error(run("rows.csv", *flags, "--image-tokens=9"), "other settings")
    assert_short_error(run("rows.csv", "--template", "what", "--image", "{foto}"), "--image has")


def test_ollama_gives_no_context_that_would_lose_an_image(server):
    options = {"num_predict": 1}
    assert server.ollama.generate("a", "what", options=options).context
    assert not server.ollama.generate("a", "what", images=[saved(PICTURE)], options=options).context


def test_images_that_wait_to_be_decoded_hold_up_no_text_and_end_with_their_clients(server):
    vision, service = server.service._vision, server.service
    vision.load()
    before = len(vision._sizes)
    with vision._decoding:
        chats = (chat_with(data_url(noise(9, 9, seed))) for seed in range(20))
        bodies = (
            {"messages": chat + chat_with(data_url(noise(9, 8, i)))} for i, chat in enumerate(chats)
        )
        connections = [server.send("/v1/chat/completions", body) for body in bodies]
        wait_until(lambda: len(service._preparing) == 20)
        assert server.chat("hi", max_tokens=1).usage.completion_tokens == 1
        for connection in connections:
            connection.close()
        wait_until(lambda: not service._preparing)
    assert server.chat(chat_with(data_url(noise(9, 7))), max_tokens=1).usage.prompt_tokens
    assert len(vision._sizes) <= before + 5  # the four that had begun, and the last


def test_a_server_of_one_model_fetches_the_towers_files_at_its_start(folder, monkeypatch):
    may_download = []
    monkeypatch.setattr(
        Pretrained, "image_processor", lambda _: may_download.append(hub._may_download.get())
    )
    with serving(folder):
        assert may_download == [True]

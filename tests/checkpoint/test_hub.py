"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from firstword import LLM, ModelError
from firstword.checkpoint.gguf import remote
from firstword.devices.cpu.device import CpuDevice
from firstword.worker import memory
from firstword.worker.resources import Resources
from support.checkpoints import copy_of, edit_json
from support.commands import FIRSTWORD, assert_short_error, firstword
from support.gguf_files import convert
from support.logits import assert_same_bits, our_logits, random_tokens
from support.waiting import wait_until

pytestmark = pytest.mark.slow

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        folder, name = self.server.folder, self.path.rpartition(f"{COMMIT}/")[2]
        where, status, headers = self.server.refusal
        if where and where in self.path:
            return self.refuse(status, headers)
        if self.path.startswith("/api/models/some/model"):
            paths = (path for path in folder.rglob("*") if path.is_file())
            files = [{"rfilename": str(path.relative_to(folder))} for path in paths]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": files}).encode()
        elif self.path.startswith("/some/model/resolve/"):
            body = (folder / name).read_bytes()
        else:
            return self.send_error(404)
        span = self.server.takes_ranges and re.findall(r"\d+", self.headers.get("Range", ""))
        self.send_response(206 if span else 200)
        if span:
            start, whole, body = int(span[0]), len(body), body[int(span[0]) : int(span[1]) + 1]
            self.send_header("Content-Range", f"bytes {start}-{start + len(body) - 1}/{whole}")
        if self.command == "GET" and name.endswith(".gguf"):
            self.server.gguf_bytes += len(body)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.end_headers()
        if self.command == "GET" and name == self.server.stalls_on:
            self.server.stalls_on = None
            self.wfile.write(body[: len(body) // 2])
            self.rfile.read()  # until the client is gone
        elif self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def refuse(self, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_llama, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.paths = copy_of(tiny_llama, tmp_path), []
        server.stalls_on, server.refusal = None, ("", 0, {})
        server.takes_ranges, server.gguf_bytes = True, 0
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "FIRSTWORD_CACHE_DIR": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def near_hub(hub, monkeypatch, tmp_path):
    """The same hub, for a model that is opened in this process.

    The hub's client has read its environment variables already, so its constants are patched.
    """
    endpoint = hub.environment["HF_ENDPOINT"]
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": hub.environment["HF_HUB_CACHE"],
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("FIRSTWORD_CACHE_DIR", hub.environment["FIRSTWORD_CACHE_DIR"])
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(remote, "_FIRST_BYTES", 1000)  # so that a tiny header comes in pieces
    return hub


def ask(hub, model="some/model", **changes):
    return firstword("run", model, "the", "--seed=1", "--max-tokens=5", **hub.environment | changes)


def test_only_needed_files_are_fetched_and_only_once(hub, tmp_path):
    (hub.folder / "pytorch_model.bin").write_text("large")
    first = ask(hub)
    assert first.returncode == 0, first.stderr
    assert any(path.endswith("model.safetensors") for path in hub.paths)
    assert not any(path.endswith(".bin") for path in hub.paths)

    hub.paths.clear()
    assert ask(hub).stdout == first.stdout
    offline = ask(hub, HF_HUB_OFFLINE="1", FIRSTWORD_CACHE_DIR=str(tmp_path / "empty"))
    assert offline.stdout == first.stdout
    assert hub.paths == []


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"model_type": "t5"}, "not supported"),
        ({"vocab_size": 1 << 24, "hidden_size": 1 << 20}, "memory"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub, changes, word):
    edit_json(hub.folder / "config.json", **changes)
    assert_short_error(ask(hub), word)
    assert not any(path.endswith("model.safetensors") for path in hub.paths)


def test_repo_and_quant_fetch_one_file(hub, tiny_llama):
    for path in list(hub.folder.iterdir()):
        path.unlink()
    for name in ("tiny-Q8_0", "tiny-Q4_0", "mtp-tiny-Q4_0"):
        convert(tiny_llama, hub.folder / f"{name}.gguf")
    assert ask(hub, "some/model:q4_0").returncode == 0
    by_default = ask(hub)
    assert by_default.returncode == 0 and "using tiny-Q4_0" in by_default.stderr
    assert {path.rpartition("/")[2] for path in hub.paths if ".gguf" in path} == {"tiny-Q4_0.gguf"}


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_parts_in_a_subfolder_give_the_logits_of_the_local_file(near_hub, tiny_llama, takes_ranges):
    def add_rope_factors(writer):  # they come last, far behind the header
        writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, 10, dtype=np.float32))

    near_hub.takes_ranges, folder = takes_ranges, near_hub.folder / "Q4_K_M"
    folder.mkdir()
    convert(tiny_llama, folder / "tiny.gguf", edit=add_rope_factors, split_max_tensors=12)
    tokens = random_tokens(20)
    assert_same_bits(our_logits("some/model:Q4_K_M", tokens), our_logits(folder, tokens))


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"llama", b"zebra", "architecture 'zebra'"),
        (b"ggml.model\x08\0\0\0\x05", b"ggml.modex\x08\0\0\0\x05", "tokenizer"),
        (b"blk.1.ffn_up", b"blk.1.ffn_xx", "lacks"),
        (b"GGUF\x03", b"GGUF\x09", "^tiny-F32.gguf of some/model has GGUF version 9"),
    ],
)
def test_a_gguf_that_cannot_run_is_refused_from_its_header(near_hub, tiny_llama, old, new, words):
    path = convert(tiny_llama, near_hub.folder / "tiny-F32.gguf")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.raises(ModelError, match=words):
        LLM("some/model:F32")
    assert 0 < near_hub.gguf_bytes < path.stat().st_size / 10


def test_a_gguf_that_would_fit_only_in_fewer_bits_is_refused_from_its_header(
    near_hub, tiny_llama, monkeypatch
):
    size = convert(tiny_llama, near_hub.folder / "tiny-F32.gguf").stat().st_size
    monkeypatch.setattr(memory, "_HEADROOM_BYTES", 0)
    monkeypatch.setattr(CpuDevice, "scratch_bytes", lambda *_: 0)
    monkeypatch.setattr(Resources, "unclaimed_bytes", lambda *_: size // 2)
    with pytest.raises(ModelError, match="of memory for its weights"):
        LLM("some/model:F32")
    assert near_hub.gguf_bytes < size / 10


# The hub's own words, as its client's source and its users' reports give them.
_INVALID = {"X-Error-Message": "Invalid credentials in Authorization header"}
_EXPIRED = {"X-Error-Message": 'User Access Token "laptop" is expired'}
_GATED = {"X-Error-Code": "GatedRepo"}
_NO_RIGHT = {"X-Error-Message": "Please enable access to public gated repositories"}


@pytest.mark.parametrize("where", ["/api/", "config.json", ".gguf"])
@pytest.mark.parametrize(
    ("token", "status", "headers", "words"),
    [
        ("variable", 401, _INVALID, "rejects your token.*Set HF_TOKEN to a new token, or unset it"),
        ("login", 401, _EXPIRED, 'rejects your token.*"laptop" is expired.*hf auth logout'),
        ("variable", 401, _GATED, "rejects your token"),
        (None, 401, _GATED, "is gated. Accept its terms"),
        ("variable", 403, _GATED, "is gated.*Ask for access"),
        ("variable", 403, _NO_RIGHT, "no right to read.*enable access.*settings/tokens"),
        (None, 401, {}, "Check the name; a private model needs HF_TOKEN"),
        (None, 429, {}, "rate limit.*HF_TOKEN raises"),
        (None, 503, {}, "the hub failed"),
    ],
)
def test_a_refusal_names_its_cause(near_hub, monkeypatch, where, token, status, headers, words):
    near_hub.refusal = where, status, headers
    (near_hub.folder / "tiny-F32.gguf").touch()
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits before each retry
    if token == "variable":
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    elif token == "login":
        Path(constants.HF_TOKEN_PATH).write_text("hf_made_up")
    with pytest.raises(ModelError, match=words):
        LLM("some/model:F32" if where == ".gguf" else "some/model")


def test_a_refusal_is_not_hidden_by_an_unfinished_download(near_hub, tmp_path):
    near_hub.refusal = "tokenizer.json", 404, {"X-Error-Code": "EntryNotFound"}
    with pytest.raises(ModelError, match=r"hub does not have tokenizer\.json of some/model"):
        LLM("some/model")
    near_hub.refusal = "/", 429, {}
    with pytest.raises(ModelError, match=r"has no tokenizer\.json.*rate limit"):
        LLM("some/model", cache_dir=tmp_path / "without a listing")


def test_pull_downloads_and_packs(hub):
    assert firstword("pull", "some/model", **hub.environment).returncode == 0
    [entry] = json.loads(firstword("cache", "--json", **hub.environment).stdout)
    assert (entry["model"], entry["kind"]) == ("some/model", "q8 weights")
    hub.paths.clear()
    assert ask(hub).returncode == 0 and hub.paths == []
    assert firstword("pull", "some/model", **hub.environment).returncode == 0
    assert any(path.startswith("/api/models") for path in hub.paths)  # it looks for a newer commit


def test_an_unknown_model(hub):
    assert_short_error(ask(hub, "no/such"), "no/such", "Check the name")


def test_plan_downloads_no_weights(hub, tiny_llama, tmp_path):
    convert(tiny_llama, hub.folder / "model-F32.gguf")
    for model in ("some/model", "some/model:F32"):
        done = firstword("plan", model, "--hardware=h100", "--json", **hub.environment)
        assert json.loads(done.stdout)["weight_bytes"] > 0
    assert not any("safetensors" in path or "tokenizer" in path for path in hub.paths)
    assert not list((tmp_path / "hub").rglob("*.gguf"))


def test_a_download_that_was_killed_leaves_nothing_in_the_way(hub, tiny_llama):
    hub.stalls_on = "model.safetensors"
    with subprocess.Popen(
        [*FIRSTWORD, "pull", "some/model"], env=os.environ | hub.environment
    ) as pull:
        wait_until(lambda: hub.stalls_on is None)
        pull.kill()
    assert ask(hub).stdout == ask(hub, tiny_llama).stdout != ""

"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.checkpoints import copy_of, edit_json
from support.commands import FIRSTWORD, assert_short_error, firstword
from support.gguf_files import convert
from support.waiting import wait_until

pytestmark = pytest.mark.slow

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        folder, name = self.server.folder, self.path.rpartition("/")[2]
        if self.path.startswith("/api/models/some/model"):
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            body = json.dumps({"id": "some/model", "sha": COMMIT, "siblings": files}).encode()
        elif self.path.startswith("/some/model/resolve/"):
            body = (folder / name).read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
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

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_llama, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.paths = copy_of(tiny_llama, tmp_path), []
        server.stalls_on = None
        server.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "FIRSTWORD_CACHE_DIR": str(tmp_path / "cache"),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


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
        ({"model_type": "bert"}, "not supported"),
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
    for quant in ("Q8_0", "Q4_0"):
        convert(tiny_llama, hub.folder / f"tiny-{quant}.gguf")
    assert_short_error(ask(hub), "Q4_0, Q8_0")
    assert ask(hub, "some/model:q4_0").returncode == 0
    assert {path.rpartition("/")[2] for path in hub.paths if ".gguf" in path} == {"tiny-Q4_0.gguf"}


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

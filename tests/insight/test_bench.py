"""`firstword bench` counts and reports correctly. No test judges a speed."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from types import SimpleNamespace

import pytest

from firstword.insight.client import Client
from firstword.insight.limits import Limits
from firstword.insight.speed import Work
from firstword.service.offers import Offer
from firstword.service.registry import Registry
from support.checkpoints import SMOL
from support.commands import assert_short_error, firstword
from support.serving import serving, serving_registry

pytestmark = pytest.mark.slow


def test_a_local_model(tiny_llama):
    report = json.loads(firstword("bench", tiny_llama, "--profile", "--json", "--repeats=1").stdout)
    assert [row["name"] for row in report["results"]] == [
        "prefill 512",
        "decode",
        "decode, 4 sequences",
        "decode, 16 sequences",
        "decode at depth 992",
    ]
    for row in report["results"]:
        assert row["share_of_limit"] == pytest.approx(
            row["tokens_per_s"] / row["limit_tokens_per_s"]
        )
        assert {"attention", "gate_proj + up_proj", "logits"} <= row["seconds_by_operation"].keys()
        assert "sampling" not in row["seconds_by_operation"]
    assert report["peak_resident_bytes"] > report["weight_bytes"] + report["kv_bytes"] > 0
    table = firstword("bench", tiny_llama, "--kv-memory=256tokens", "--profile")
    assert all(word in table.stdout for word in ("GB/s", "decode, 4 sequences", "attention"))
    assert "Skipping prefill 512" in table.stderr


def test_limits_follow_from_the_models_shape(smol):
    limits, setup = Limits(10e9, 100e9, 50e9), smol._service.setup
    layers = 30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536)
    weight_bytes = (layers + 49152 * 576) * 34 / 32
    decode, prefill = Work(True, 1, depth=999), Work(False, 512)
    seconds, bound = limits.least_seconds(setup.step, decode.size(setup.step_rows))
    assert (seconds, bound) == (pytest.approx((weight_bytes + 1000 * 23040) / 10e9), "bandwidth")
    seconds, bound = limits.least_seconds(setup.step, prefill.size(setup.step_rows))
    # After the last layer's queries, keys and values, only the last token goes on.
    attention = 512 * 513 / 2 * (29 + 1 / 512) * 2 * 576
    products = 512 * layers - 511 * 576 * (576 + 3 * 1536) + 49152 * 576
    assert (seconds, bound) == (pytest.approx(products / 100e9 + attention / 50e9), "compute")


def test_a_sweep_of_our_server(tmp_path):
    sweep = "--prompt-tokens=8,20 --output-tokens=6 --users=1,3 --shared-prefix=0,32 --requests=3"
    with serving(SMOL, {"api_key": "key"}) as server:
        command = ["bench", "--url", server.url + "/v1", *sweep.split(), "--api-key=key"]
        plot = tmp_path / "plot.png"
        report = json.loads(
            firstword(*command, "--json", "--plot", plot, "--max-ttft=1e9", "--max-tpot=1e9").stdout
        )
        table = firstword(*command, "--chat", "--rate=50", "--max-tpot=0").stdout
        assert_short_error(firstword(*command[:-1]), "401")
    assert len(report["results"]) == 8 and plot.read_bytes().startswith(b"\x89PNG")
    for row in report["results"]:
        asked = row["scenario"]["prompt_tokens"] + row["scenario"]["shared_prefix_tokens"]
        assert (row["prompt_tokens"], row["output_tokens"], row["failed"]) == (3 * asked, 18, 0)
        assert row["ttft_s"]["p50"] <= row["ttft_s"]["p99"] <= row["latency_s"]["p99"]
        assert row["peak_kv_bytes"] is not None
    best = max(row["output_tokens_per_s"] for row in report["results"][:2])
    assert report["goal"]["best_output_tokens_per_s"]["8 in, 6 out"] == best
    assert "50/s" in table and table.count("not met") == 4


def test_kv_memory_is_read_from_a_server_of_several_models(tiny_llama):
    offers = [Offer(name, str(tiny_llama)) for name in ("first", 'an {odd} "name"')]
    with serving_registry(registry := Registry(offers)) as server:
        client = Client(server.url)
        assert client.kv_used_bytes() == 0  # no model is loaded yet
        for offer in offers:
            assert client.complete(offer.name, "the", 2).error is None
        for entry, used in zip(registry.entries, (3, 40), strict=True):
            stats = entry.service.stats()
            busy = SimpleNamespace(totals=stats.totals | {"kv_used_bytes": used})
            entry.service.stats = lambda busy=busy: busy
        assert client.kv_used_bytes() == 43
        for entry in registry.entries:
            del entry.service.stats


class Foreign(BaseHTTPRequestHandler):
    """Sends seven tokens in one chunk, and fails in three ways after each success."""

    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        turn = next(self.server.turns) % 4
        if turn == 1:
            return self.send_error(429)
        ending = {0: {"usage": {"prompt_tokens": 5, "completion_tokens": 7}}, 2: {"error": "oops"}}
        self.send_response(200)
        self.end_headers()
        for chunk in ({"choices": [{"text": "a b c d e f g"}]}, ending.get(turn, {})):
            self.wfile.write(f": ping\r\n\r\ndata: {json.dumps(chunk)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


def test_tokens_come_from_usage_and_failures_are_reported():
    with ThreadingHTTPServer(("127.0.0.1", 0), Foreign) as server:
        server.turns = count()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = "--prompt-tokens=5 --output-tokens=7 --users=2 --requests=8 --json"
        done = firstword("bench", "m", f"--url=127.0.0.1:{server.server_port}", *flags.split())
        server.shutdown()
    report = json.loads(done.stdout)
    [row] = report["results"]
    assert (row["output_tokens"], row["failed"], row["peak_kv_bytes"]) == (14, 6, None)
    assert all(word in done.stderr for word in ("429", "oops", "without usage"))
    assert report["goal"]["best_output_tokens_per_s"] == {"5 in, 7 out": None}


def test_mistakes(tiny_llama):
    assert_short_error(firstword("bench"), "MODEL or --url")
    assert_short_error(firstword("bench", tiny_llama, "--users=few"), "--users")
    assert_short_error(firstword("bench", "--url=ftp://127.0.0.1"), "not a URL")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert_short_error(
            firstword("bench", f"--url=127.0.0.1:{closed.getsockname()[1]}"), "--url"
        )

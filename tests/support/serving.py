"""Real servers on loopback."""

import contextlib
import http.client
import json
import re
import subprocess
import tempfile
import threading
from pathlib import Path
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from firstword.errors import UnavailableError
from firstword.server.launch import Server
from firstword.server.state import ServerOptions
from firstword.service.offers import Offer
from firstword.service.opening import open_service
from firstword.service.registry import Registry
from firstword.service.service import Service
from support.commands import FIRSTWORD
from support.waiting import wait_until


class Endpoint:
    def __init__(self, url):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def send(self, path, body=None, method=None, **headers):
        """The open connection, before anything is read from it."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
        return connection

    def fetch(self, *arguments, **headers):
        with contextlib.closing(self.send(*arguments, **headers)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics").text)
        samples = (s for f in families for s in f.samples if s.name == f"firstword_{name}")
        [value] = (s.value for s in samples if labels.items() <= s.labels.items())
        return value

    def complete(self, prompt, model="any", **settings):
        return self.client.completions.create(model=model, prompt=prompt, **settings)

    def chat(self, messages, model="any", **settings):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.client.chat.completions.create(model=model, messages=messages, **settings)


@contextlib.contextmanager
def serving(model, settings=None, may_load=None, rewrite=None, **options):
    def load(offer):
        assert may_load is None or may_load.wait(60)
        return (
            Service(str(model), options, rewrite) if rewrite else open_service(str(model), options)
        )

    registry = Registry([Offer(str(model), str(model), options)], open_offer=load)
    with serving_registry(registry, settings, waits=may_load is None) as endpoint:
        endpoint.service = registry.entries[0].service
        if isinstance(endpoint.service, Service):
            endpoint.engine = endpoint.service._router.engine
        yield endpoint


@contextlib.contextmanager
def serving_registry(registry, settings=None, waits=True):
    server = Server(ServerOptions(port=0, drain_timeout_s=0, **settings or {}), registry)

    def serve():
        try:
            server.serve_until_stopped()
        except UnavailableError as error:
            endpoint.failure = error

    endpoint, thread = Endpoint(server.url), threading.Thread(target=serve)
    endpoint.state, endpoint.failure = server.state, None
    thread.start()
    try:
        if waits:
            wait_until(lambda: registry.is_ready or server.should_exit)
        yield endpoint
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def serving_process(*arguments, prefix=(), env=None):
    command = [*prefix, *FIRSTWORD, "serve", "--port=0", *arguments]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=env) as process,
    ):
        try:
            read_log = Path(log.name).read_text
            wait_until(lambda: "Serving" in read_log() or process.poll() is not None)
            assert process.poll() is None, read_log()
            endpoint = Endpoint(re.search(r"http://[\d.:]+", read_log())[0])
            endpoint.process, endpoint.log = process, read_log
            yield endpoint
        finally:
            process.kill()

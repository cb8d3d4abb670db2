"""Servers on the loopback interface: in a thread of this process, or as the real command."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.parse

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets
from tests.helpers import random_stored
from tests.torch_bridge.models import CONFIGS
from torch_bridge import Engine, Model
from torch_bridge.server import address
from torch_bridge.server.orders import Service
from torch_bridge.server.running import Server
from torch_bridge.server.worker import Worker

POISON = 258
"""The token that makes NaN of every state."""

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def chat_model(**files):
    """A hybrid with byte tokens and a chat template, which writes only ASCII and its stop token."""
    config = CONFIGS["hybrid"].replace(vocab_size=260, tied_head=False, head_bias=True)
    stored = random_stored(config)

    def read(name):
        weight = stored.read(name)
        if name == "embedding":
            weight[POISON] = np.nan
        if name == "head_bias":
            weight[128:256] = weight[257:] = -60
        return weight

    files = dict(byte_assets().files) | {"chat_template.jinja": TEMPLATE.encode()} | files
    return dataclasses.replace(stored, read=read, assets=Assets(tuple(files.items())))


class Client:
    """Plain HTTP, for what the `openai` client would not send."""

    def __init__(self, url):
        self.url, self.address = url, urllib.parse.urlsplit(url).netloc

    def start(self, body=None, path="/v1/completions", **headers):
        """A connection with the request sent. A header of None is left out."""
        connection = http.client.HTTPConnection(self.address, timeout=60)
        headers = {"Content_Type": "application/json"} | headers
        headers = {name.replace("_", "-"): x for name, x in headers.items() if x is not None}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def send(self, *args, **headers):
        return finish(self.start(*args, **headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send(path="/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(x.value for x in samples if x.name.endswith(name) and x.labels == labels)


def finish(connection):
    """The status, and the body: parsed JSON, a list of events, or text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        kind, text = response.headers.get_content_type(), response.read().decode()
    if kind == "text/event-stream":
        *events, done = re.findall(r"^data: (.*)\n\n", text, re.M)
        assert done == "[DONE]"
        return response.status, [json.loads(event) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def in_thread(stored, *, key=None, slots=4, places=12, max_length=200):
    """A `Client` that also has the `model`, the `engine`, the `server`, and `errors` of its run."""
    model = Model.from_stored(stored, device="cpu")
    engine = Engine(model, slots=slots, max_length=max_length, prefill_chunk=32)
    tokenizer = Tokenizer(stored.assets)
    service = Service("tiny", stored.config, tokenizer, max_length=max_length, places=places)
    with address.listen("127.0.0.1", 0, has_key=False) as listener:
        server = Server(service, Worker(engine, service, None), listener, key=key, host="127.0.0.1")
        client = Client(f"{address.url(listener)}/v1")
        client.model, client.engine, client.server, client.errors = model, engine, server, []

        def run():
            try:
                server.run()
            except Exception as error:
                client.errors.append(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield client
        finally:
            server.stop()
            thread.join(60)
            assert not thread.is_alive()


@contextlib.contextmanager
def command(model, log, *words, ranks=1, **environment):
    """A `Client` that also has the `process`, whose output goes to the file `log`."""
    start = [sys.executable, "-m"]
    if ranks > 1:
        start += ["torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
        start += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m"]
    words = [*start, "torch_bridge", "serve", str(model), "--port=0", "--device=cpu", *words]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | environment
    with (
        log.open("w") as out,
        subprocess.Popen(words, stdout=out, stderr=out, env=environment) as process,
    ):
        try:
            wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            client = Client(re.search(r"http://\S+/v1", log.read_text())[0])
            client.process = process
            yield client
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()

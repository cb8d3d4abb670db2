"""A long run of good, bad and abandoned requests, against the real command."""

import concurrent.futures
import random

import pytest

import torch_bridge
from tests.torch_bridge.server import servers

pytestmark = pytest.mark.slow

REQUESTS, WARM, CLIENTS = 2000, 500, 20
SETTINGS = [
    {"temperature": 0.0, "repetition_penalty": 1.5},
    {"temperature": 1.0},
    {"temperature": 2.0, "top_k": 9},
    {"temperature": 1.5, "top_p": 0.8},
]
BAD = [
    (b"{", 400),
    ({"prompt": "a" * 300}, 400),
    ({"prompt": "a", "logit_bias": {"1": 1}}, 400),
    ({"prompt": [5] * 40 + [servers.POISON]}, 500),
    ({"prompt": [servers.POISON], "stream": True}, 500),
]


def conversations(model, count):
    """Pairs of turns, each a request and the text that it gets alone."""
    dice = random.Random(0)
    for seed in range(count):
        prompt, turns = [], []
        for _ in range(2):
            prompt = prompt + dice.choices(range(128), k=dice.choice([1, 5, 20, 70]))
            options, new = dice.choice(SETTINGS) | {"seed": seed}, dice.randint(1, 24)
            tokens = model.generate([prompt], max_new_tokens=new, **options)[0].tolist()
            text = bytes(token for token in tokens[len(prompt) :] if token < 256).decode()
            body = {"prompt": prompt, "max_tokens": new, "ignore_eos": True} | options
            turns.append((body | {"logprobs": dice.choice([None, 2])}, text))
            prompt = tokens
        yield turns


def test_every_good_request_is_answered_as_alone_in_flat_memory(chat_folder, tmp_path):
    talks = list(conversations(torch_bridge.load(chat_folder, device="cpu"), 150))

    def two_requests(number):
        dice = random.Random(number)
        for body, text in dice.choice(talks):
            kind, body = dice.random(), body | {"stream": dice.random() < 0.5}
            if kind < 0.1:
                body, status = dice.choice(BAD)
                assert client.send(body)[0] == status
            elif kind < 0.2:
                connection = client.start(body | {"max_tokens": 60})
                if body["stream"] and dice.random() < 0.5:
                    connection.sock.recv(1)
                connection.close()
            else:
                status, answer = client.send(body)
                assert status == 200
                parts = answer if body["stream"] else [answer]
                assert "".join(part["choices"][0]["text"] for part in parts) == text

    words = "--slots=16", "--max-length=256", "--prefill-chunk=32"
    with servers.command(chat_folder, tmp_path / "log", *words) as client:
        memory = []
        for numbers in (range(WARM // 2), range(WARM // 2, REQUESTS // 2)):
            with concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(two_requests, numbers))
            servers.wait_until(lambda: client.metric("running") + client.metric("waiting") == 0)
            memory.append(client.metric("process_resident_memory_bytes"))
        print(f"resident MB after {WARM} and {REQUESTS} requests:", [x / 1e6 for x in memory])
        assert client.metric("choices_total", finish="cancelled") > 50
        assert client.metric("reused_tokens_total") > 0
    assert memory[0] > 0
    assert memory[1] - memory[0] < 3e6
    assert "Traceback" not in (tmp_path / "log").read_text()

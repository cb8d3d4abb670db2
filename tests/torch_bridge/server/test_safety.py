"""Who may call the server, its limits, and how it ends."""

import signal
import socket
import threading

import pytest

from tests.torch_bridge.server import servers
from tests.torch_bridge.server.servers import POISON, finish, wait_until
from torch_bridge.cli.main import main
from torch_bridge.server import address, guard

SHORT = {"prompt": "a", "max_tokens": 3, "seed": 0, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 10**5}


@pytest.fixture
def small():
    with servers.in_thread(servers.chat_model(), slots=2, places=3, max_length=10**5 + 1) as client:
        yield client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Content_Type": "text/plain"}, 415),
        ({"Content_Type": "text/plain; application/json"}, 415),
        ({"Content_Type": None}, 415),
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Sec_Fetch_Mode": "cors"}, 200),  # Node.js sends this.
    ],
    ids=str,
)
def test_what_a_web_page_can_send_is_refused(served, headers, status):
    assert served.send(SHORT, **headers)[0] == status


def test_a_key_guards_all_but_the_health_check():
    with servers.in_thread(servers.chat_model(), key="sesame") as served:
        for request in ((SHORT,), (None, "/v1/models"), (None, "/metrics"), (None, "/other")):
            for given in (None, "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame"):
                assert served.send(*request, Authorization=given)[0] == 401
        assert served.send(path="/health")[0] == 200
        assert served.send(SHORT, Authorization="Bearer sesame", Host="npu.example")[0] == 200


def test_a_large_body_is_refused_with_or_without_its_length(served):
    limit = guard.body_limit(200)
    assert served.send(b"", Content_Length=str(limit + 1))[0] == 413
    assert served.send(iter([b" " * limit, b" "]))[0] == 413
    assert served.send(b'{"prompt": "a"}'.ljust(limit))[0] == 200


def test_a_body_that_never_comes_holds_no_place_and_times_out(served, monkeypatch):
    stalled = [served.start(b"{", Content_Length="9") for _ in range(13)]
    assert served.send(SHORT)[0] == 200
    for connection in stalled:
        connection.close()
    monkeypatch.setattr(address, "STALL_SECONDS", 0.05)
    assert served.send(b"{", Content_Length="9")[0] == 408


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_says_so_and_a_client_that_leaves_frees_its_place(small, stream):
    held = [small.start(ENDLESS | {"stream": stream}) for _ in range(3)]
    wait_until(lambda: (small.engine.running, small.engine.waiting) == (2, 1))
    assert (small.metric("running"), small.metric("waiting")) == (2, 1)
    status, answer = small.send(SHORT)
    assert (status, answer["error"]["code"]) == (429, "queue_full")
    for connection in held:
        connection.close()
    wait_until(lambda: small.metric("choices_total", finish="cancelled") == 3)
    assert not small.engine.busy
    assert small.send(SHORT | {"n": 3})[0] == 200


def test_nan_ends_its_own_request_alone(served):
    body = SHORT | {"max_tokens": 40}
    want = served.send(body)[1]["choices"]
    good, bad = served.start(body), served.start(body | {"prompt": [1, POISON], "logprobs": 1})
    status, answer = finish(bad)
    assert (status, "not finite" in answer["error"]["message"]) == (500, True)
    assert finish(good)[1]["choices"] == served.send(body)[1]["choices"] == want


def test_an_error_that_quotes_the_prompt_is_logged_without_it(served, monkeypatch, capsys):
    def fail(*args):
        raise KeyError("my secret")

    monkeypatch.setattr("jaxmodel.formats.detokenizing.TextStream.add", fail)
    assert served.send(SHORT)[0] == 500
    monkeypatch.setattr("jaxmodel.formats.tokenizer.Tokenizer.encode_arrays", fail)
    assert served.send(SHORT)[0] == 500
    log = capsys.readouterr().err
    assert (log.count("KeyError in fail"), "secret" in log) == (2, False)


def test_a_failed_device_answers_every_request_and_ends_the_server(small, monkeypatch):
    whole, stream = small.start(ENDLESS), small.start(ENDLESS | {"stream": True})
    wait_until(lambda: small.metric("generated_tokens_total") > 20 and small.engine.running == 2)
    wait_until(lambda: stream.sock.recv(1, socket.MSG_PEEK))
    stalled = small.start(b"{", Content_Length="9")
    small.send(path="/health")
    monkeypatch.setattr("torch_bridge.server.running._LAST_SECONDS", 0.5)
    monkeypatch.setattr(small.engine, "_step", lambda *_: 1 / 0)
    assert finish(whole)[0] == 500
    assert "stopping" in finish(stream)[1][-1]["error"]["message"]
    wait_until(lambda: small.errors)
    stalled.close()


def test_a_stop_lets_in_nobody_and_finishes_what_waits(small, monkeypatch):
    go, step = threading.Event(), small.engine.step
    monkeypatch.setattr(small.engine, "step", lambda: step() if go.is_set() else go.wait(0.01) * [])
    held = [small.start(SHORT) for _ in range(3)]
    wait_until(lambda: small.engine.waiting == 3)
    small.server.stop()
    small.server.stop(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        small.server.stop(signal.SIGINT)
    wait_until(lambda: not small.server._http.servers[0].is_serving())
    with pytest.raises(ConnectionRefusedError):
        small.send(SHORT)
    go.set()
    assert [finish(connection)[0] for connection in held] == [200] * 3


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_command_finishes_on_sigterm_and_logs_no_prompt(chat_folder, served, tmp_path, ranks):
    log, body = tmp_path / "log", SHORT | {"prompt": "my secret", "max_tokens": 190, "n": 2}
    key = {"Authorization": "Bearer sesame"}
    with servers.command(chat_folder, log, ranks=ranks, TORCH_BRIDGE_API_KEY="sesame") as client:
        assert client.address.startswith("127.0.0.1:")
        assert client.send(body, "/v1/completions?secret")[0] == 401
        assert client.send(body | {"secret": 1}, **key)[0] == 400
        assert client.send(body | {"prompt": [POISON]}, **key)[0] == 500
        leaving = client.start(body | {"stream": True, "max_tokens": 4000}, **key)
        leaving.sock.recv(1)
        leaving.close()
        running = client.start(body | {"stream": True}, **key)
        running.sock.recv(1, socket.MSG_PEEK)
        client.process.send_signal(signal.SIGTERM)
        parts = [event["choices"][0] for event in finish(running)[1]]
        status = client.process.wait(25)  # After 30 s, torchrun would kill a rank that hangs.
    for want in served.send(body)[1]["choices"]:
        assert "".join(x["text"] for x in parts if x["index"] == want["index"]) == want["text"]
    assert status == 0 or ranks > 1  # torchrun reports the signal.
    assert "secret" not in log.read_text()
    assert "sesame" not in log.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--host=0.0.0.0"], "needs a key; set TORCH_BRIDGE_API_KEY"),
        (["--host=::"], "needs a key"),
        (["--api-key="], "--api-key is empty"),
        (["--api-key=two words"], "cannot go into a header"),
        (["--port=65536"], "from 0 to 65535"),
        (["--slots=0"], "above 0"),
        (["--max-length=65"], "--max-length must be at most the model's limit of 64"),
        (["--slots=9999999999"], "with --max-length or --slots"),
    ],
    ids=str,
)
def test_bad_flags_get_one_line(folder, capsys, words, message):
    assert main(["serve", folder, "--port=0", *words]) == 2
    assert message in capsys.readouterr().err


def test_a_port_in_use_is_named_before_the_model_is_read(served, capsys):
    assert main(["serve", "no-such-model", "--port", served.address.partition(":")[2]]) == 2
    assert "give another --host or --port" in capsys.readouterr().err

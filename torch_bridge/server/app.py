"""The routes, and a request's life from its body to its last byte."""

import asyncio
import concurrent.futures
import contextlib
import json
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxmodel.formats.replies import Reply
from jaxmodel.support import progress
from torch_bridge.server import guard
from torch_bridge.server.answers import Answer, speller
from torch_bridge.server.errors import Refusal
from torch_bridge.server.orders import Order, Service
from torch_bridge.server.worker import Worker, explained

_ROUTES = ("/v1/completions", "/v1/chat/completions", "/v1/models", "/health", "/metrics")
_LARGE_BODY = 2**16  # Larger ones are tokenized one at a time, so that they delay no others.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the tokens back.
]


def make_app(service: Service, worker: Worker, *, key: str | None, host: str) -> ASGIApp:
    """The routes, behind the check on callers."""
    api, desk = FastAPI(openapi_url=None, redirect_slashes=False), _Desk(service, worker)
    card = {"id": service.name, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "torch-bridge", "max_model_len": service.max_length}

    @api.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return _Handler(desk.serve, request, service.completion)

    @api.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return _Handler(desk.serve, request, service.chat)

    @api.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_name(name)
        return JSONResponse(card)

    @api.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if worker.failed:
            raise Refusal(503, "the server is stopping")
        return JSONResponse({"status": "ok"})

    @api.get("/metrics")
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @api.exception_handler(Refusal)
    async def refused(request: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @api.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST to {' or '.join(_ROUTES[:2])}, or GET {', '.join(_ROUTES[2:])}"
        return Refusal(error.status_code, f"{error.detail}; {routes}").response()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in _ROUTES else "other"

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                worker.metrics.responses.labels(route, message["status"]).inc()
            await send(message)

        try:
            guard.check_caller(Headers(scope=scope), key, host, public=route == "/health")
        except Refusal as refusal:
            return await refusal.response()(scope, receive, counted)
        await api(scope, receive, counted)

    return guarded


class _Handler(Response):
    """A response that is worked out while it is sent, so that one `finally` frees its slots."""

    def __init__(self, serve: Callable[..., Awaitable[None]], *args: Any) -> None:
        super().__init__()
        self._serve, self._args = serve, args

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._serve(*self._args, send)


class _Desk:
    """Takes generating requests. It lives in the server's event loop."""

    def __init__(self, service: Service, worker: Worker) -> None:
        self._service, self._worker = service, worker
        self._spell, self._taken = speller(service.tokenizer.backend), 0
        self._slow_lane = concurrent.futures.ThreadPoolExecutor(1)

    async def serve(self, request: Request, parse: Callable[[bytes], Order], send: Send) -> None:
        out = _Output(request, send)
        try:
            self._check_room(1)
            body = await guard.read_body(request, guard.body_limit(self._service.max_length))
            with self._places(1):
                threads = self._slow_lane if len(body) > _LARGE_BODY else None
                order = await asyncio.get_running_loop().run_in_executor(threads, parse, body)
            with self._places(len(order.wishes)):
                await self._answer(order, request, out)
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            await out.refuse(refusal)
        except Exception as error:  # A traceback's message could put the prompt into the log.
            progress.say(f"a request failed: {explained(error)}")
            await out.refuse(Refusal(500, explained(error)))

    def _check_room(self, count: int) -> None:
        if self._taken + count > self._service.places:
            message = f"the server's {self._service.places} slots and queue places are taken"
            raise Refusal(429, f"{message}; try again shortly", code="queue_full")

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        self._check_room(count)
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count

    async def _answer(self, order: Order, request: Request, out: "_Output") -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(news.set)

        jobs = self._worker.submit(order.wishes, wake, each_token=order.stream)
        replies = [job.reply for job in jobs]
        gone = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
        gone.add_done_callback(lambda _: news.set())
        try:
            answer = Answer(order, replies, self._service.name, self._spell)
            while not answer.is_sent:
                await news.wait()
                news.clear()
                if gone.done():
                    return
                is_finished = all(reply.finish for reply in replies)
                _raise_errors(replies)
                if order.stream:
                    await out.events(answer.chunks(), last=answer.is_sent)
                elif is_finished:
                    await out.whole(await asyncio.to_thread(lambda: JSONResponse(answer.whole())))
        finally:
            gone.cancel()
            self._worker.cancel(jobs)


def _raise_errors(replies: Sequence[Reply]) -> None:
    for reply in replies:
        if reply.error:
            raise Refusal(500, explained(reply.error))


class _Output:
    """One response, or a stream of server-sent events that starts with its first."""

    def __init__(self, request: Request, send: Send) -> None:
        self._request, self._send, self._streaming = request, send, False

    async def whole(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def events(self, chunks: Sequence[object], *, last: bool) -> None:
        if not self._streaming:
            self._streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        lines = [*map(json.dumps, chunks), *["[DONE]"] * last]
        body = "".join(f"data: {line}\n\n" for line in lines).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def refuse(self, refusal: Refusal) -> None:
        if self._streaming:
            await self.events([refusal.body], last=True)
        else:
            await self.whole(refusal.response())

"""Who may use the server, and how much a request may send."""

import asyncio
import codecs
import hmac
import re

from starlette.datastructures import Headers
from starlette.requests import Request

from torch_bridge.server import address
from torch_bridge.server.errors import Refusal


def body_limit(max_length: int) -> int:
    """In bytes."""
    return 2**20 + 16 * max_length


def check_caller(headers: Headers, key: str | None, host: str, *, public: bool) -> None:
    """Refuse web pages, and callers without the key unless the route is `public`.

    Args:
        host: The name that the server was told to listen on.
    """
    # A page can make its visitor's browser call any address, but cannot remove these headers.
    if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
        raise Refusal(403, "web pages may not call this server; call it from a program")
    if public:
        return
    if key is None:
        # A page can also point its own name at 127.0.0.1. That name is then in the Host header.
        name = re.sub(r":[0-9]*$", "", headers.get("host", "localhost")).strip("[]").lower()
        if not (name in ("localhost", host.lower()) or address.is_loopback(name)):
            raise Refusal(
                403, "without a key, the Host must be localhost; start the server with --api-key"
            )
        return
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), key.encode()):
        message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
        raise Refusal(401, message, code="invalid_api_key")


async def read_body(request: Request, limit: int) -> bytes:
    """A JSON body. No HTML form can send that type."""
    if (
        request.headers.get("content-type", "").partition(";")[0].strip().lower()
        != "application/json"
    ):
        raise Refusal(415, "send the header Content-Type: application/json")
    too_large = Refusal(413, f"the body is over {limit} bytes; send fewer or shorter prompts")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(address.STALL_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        message = f"the body did not arrive in {address.STALL_SECONDS} s; send it again"
        raise Refusal(408, message) from None
    return bytes(body).removeprefix(codecs.BOM_UTF8)

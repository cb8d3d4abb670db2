"""A request that gets no answer, in OpenAI's error format."""

from typing import Any

from fastapi.responses import JSONResponse

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    """`message` goes to the client and never into a log, since it may quote the request."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))

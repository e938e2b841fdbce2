"""The routes, and OpenAI's shapes for their answers."""

import asyncio
import json
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from secrets import compare_digest, token_hex
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tercet import web
from tercet.data.records import Unusable
from tercet.messages import RewardFailed, UserError, explain, say
from tercet.serving.choices import Choice
from tercet.serving.requests import MOST_BYTES, ChatRequest, ScoreRequest
from tercet.serving.service import NotFound, Service
from tercet.settings import LOOPBACK, ServeSettings

MOST_AT_ONCE = 128  # requests
POLL_SECONDS = 0.025
Row = dict[str, Any]


def _error(status: int, message: str) -> Row:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _usage(choices: list[Choice]) -> Row:
    prompt, written = len(choices[0].request.prompt), sum(len(choice.request.tokens) for choice in choices)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


class Routes:
    def __init__(self, service: Service):
        self.service, self.started, self.busy = service, int(time.time()), 0

    def route(self, path: str, method: str, answer: Callable[[Request], Awaitable[Response]]) -> Route:
        async def checked(request: Request) -> Response:
            if refusal := self._refusal(request):
                raise HTTPException(*refusal)
            try:
                return await answer(request)
            except (UserError, Unusable, ValueError) as error:
                status = 404 if isinstance(error, NotFound) else 500 if isinstance(error, RewardFailed) else 400
                raise HTTPException(status, explain(error)) from None

        return Route(path, checked, methods=[method])

    async def models(self, request: Request) -> Response:
        about = {"object": "model", "created": self.started, "owned_by": "tercet"}
        if "name" in request.path_params:
            return JSONResponse({"id": self.service.label(request.path_params["name"])} | about)
        return JSONResponse({"object": "list", "data": [{"id": label} | about for label in self.service.models]})

    async def score(self, request: Request) -> Response:
        body = ScoreRequest.model_validate_json(await request.body())
        return JSONResponse({"scores": await self._on_worker(self.service.score, body)})

    async def chat(self, request: Request) -> Response:
        body = ChatRequest.model_validate_json(await request.body())
        label, choices = self.service.label(body.model), await self._on_worker(self.service.prepare, body)
        head = {"id": f"chatcmpl-{token_hex(12)}", "created": int(time.time()), "model": label}
        growth = self._growth(request, label, choices)
        if body.stream:
            usage = (lambda: _usage(choices)) if body.stream_options.include_usage else None
            events = _events(head | {"object": "chat.completion.chunk"}, len(choices), growth, usage)
            return StreamingResponse(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        async for _ in growth:
            pass
        rows = [
            {"index": index, "message": {"role": "assistant", "content": one.sent}, "finish_reason": one.finish_reason}
            for index, one in enumerate(choices)
        ]
        return JSONResponse(head | {"object": "chat.completion", "choices": rows, "usage": _usage(choices)})

    async def _growth(self, request: Request, label: str, choices: list[Choice]) -> AsyncGenerator[Row, None]:
        """Each piece of each reply. However this ends, the model stops working on them."""
        self.busy += 1
        try:
            self.service.start(label, choices)
            while not all(choice.finish_reason for choice in choices) and not await request.is_disconnected():
                await asyncio.sleep(POLL_SECONDS)
                for index, choice in enumerate(choices):
                    if choice.finish_reason:
                        continue
                    text = choice.news()
                    if choice.request.error:
                        raise HTTPException(500, f"the model failed: {explain(choice.request.error)}")
                    if text:
                        yield {"index": index, "delta": {"content": text}, "finish_reason": None}
                    if choice.finish_reason:
                        yield {"index": index, "delta": {}, "finish_reason": choice.finish_reason}
        finally:
            self.busy -= 1
            for choice in choices:
                choice.draft.cancel()

    async def _on_worker(self, work: Callable[[Any], Any], body: Any) -> Any:
        if self.busy >= MOST_AT_ONCE:
            raise HTTPException(429, f"{MOST_AT_ONCE} requests are being served; try again soon")
        self.busy += 1
        try:
            return await asyncio.wrap_future(self.service.worker.submit(work, body))
        finally:
            self.busy -= 1

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        key = self.service.settings.api_key
        if key and not compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            return 401, "The API key is missing or wrong."
        if not key and request.headers.get("origin"):  # any web page may send a plain POST to this machine
            return 403, "A request from a web page needs --api-key."
        return web.refusal(request, None if key else LOOPBACK, "--api-key", MOST_BYTES)


async def _events(
    head: Row, count: int, growth: AsyncGenerator[Row, None], usage: Callable[[], Row] | None
) -> AsyncIterator[str]:
    def event(row: Row) -> str:
        return f"data: {json.dumps(row)}\n\n"

    for index in range(count):
        opening = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield event(head | {"choices": [opening]})
    try:
        async with aclosing(growth):
            async for piece in growth:
                yield event(head | {"choices": [piece]})
    except HTTPException as error:  # the status has gone out already
        yield event(_error(error.status_code, error.detail))
        return
    if usage:
        yield event(head | {"choices": [], "usage": usage()})
    yield "data: [DONE]\n\n"


def build_app(service: Service) -> Starlette:
    def refused(request: Request, error: Any) -> Response:
        return JSONResponse(_error(error.status_code, error.detail), error.status_code)

    routes = Routes(service)
    listed = [
        routes.route("/v1/models", "GET", routes.models),
        routes.route("/v1/models/{name:path}", "GET", routes.models),
        routes.route("/v1/chat/completions", "POST", routes.chat),
        routes.route("/v1/score", "POST", routes.score),
    ]
    return Starlette(routes=listed, exception_handlers={HTTPException: refused})


def server_of(settings: ServeSettings) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(build_app(Service(settings)), log_level="warning", timeout_graceful_shutdown=2)
    )


def serve(settings: ServeSettings) -> None:
    """Serve until interrupted."""
    is_ipv6 = ":" in settings.host
    try:  # before the models load, so that a taken port is known at once
        place = settings.host, settings.port
        listener = socket.create_server(place, family=socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    except OSError as error:
        raise UserError(f"cannot listen on {settings.host}, port {settings.port}: {error.strerror}") from None
    with listener:
        server = server_of(settings)
        host = f"[{settings.host}]" if is_ipv6 else settings.host
        say(f"Serving at http://{host}:{settings.port}/v1 (Ctrl-C stops it)")
        server.run([listener])

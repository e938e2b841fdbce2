"""What may reach Gradio. It has routes that store, serve and fetch files; these pages need none of them."""

import json
import re
from collections.abc import Sequence
from typing import Any

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tercet import web

MOST_BYTES = 8_000_000  # in a request
ROUTES = re.compile(
    r"/(config|theme\.css|favicon\.ico|manifest\.json|login|logout)?/?"
    r"|/(assets|static|svelte)/.+"
    r"|/gradio_api/(queue/(join|data)|heartbeat/[\w-]+|run/\w+|cancel|reset|info|startup-events|app_id)/?"
)
# Should any text ever get through unescaped, the browser still fetches nothing from elsewhere.
POLICY = "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; frame-ancestors 'self'; form-action 'self'"


def _names_a_file(body: bytes) -> bool:
    """Gradio copies or downloads any file that a request describes, whichever input it is sent for."""
    found = []

    def note(fields: dict[str, Any]) -> dict[str, Any]:
        found.append("path" in fields)
        return fields

    try:
        json.loads(body, object_hook=note)
    except (ValueError, RecursionError):  # the login form, or something that Gradio will refuse
        return False
    return any(found)


class Guard:
    def __init__(self, app: ASGIApp, hosts: Sequence[str] | None):
        self.app, self.hosts = app, hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        if refusal := await self._refusal(request):
            return await JSONResponse({"error": refusal[1], "detail": refusal[1]}, refusal[0])(scope, receive, send)
        unread = [await request.body()]

        async def replay() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        async def with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).append("Content-Security-Policy", POLICY)
            await send(message)

        await self.app(scope, replay, with_policy)

    async def _refusal(self, request: Request) -> tuple[int, str] | None:
        if not ROUTES.fullmatch(request.scope["path"]):
            return 404, "Tercet does not serve this route."
        if refusal := web.refusal(request, self.hosts, "--login", MOST_BYTES):
            return refusal
        if _names_a_file(await request.body()):
            return 400, "A request may not name a file."
        return None

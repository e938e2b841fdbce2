"""What both servers, the pages and the API, refuse before they read a request."""

from collections.abc import Sequence

from starlette.requests import Request


def refusal(request: Request, hosts: Sequence[str] | None, flag: str, most_bytes: int) -> tuple[int, str] | None:
    """`hosts` are the names that the server answers to. Another site could point its own name at this machine."""
    if hosts and request.url.hostname not in hosts:
        return 403, f"Open this as 127.0.0.1 or localhost. Any other name needs {flag}."
    if "transfer-encoding" in request.headers:
        return 411, "A request must state its length."
    if int(request.headers.get("content-length", 0)) > most_bytes:
        return 413, f"A request may hold at most {most_bytes // 10**6} MB."
    return None

"""Access control for the dashboard: `Host` header validation and token authentication."""

import hmac
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.middleware.base import RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response

from broker_server.dashboard import rendering

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class AuthMiddleware:
    """Rejects a request with an unknown `Host` header, or without the token if one is set."""

    def __init__(self, allowed_hosts: Iterable[str], token: str) -> None:
        self._allowed_hosts = {*_LOOPBACK_HOSTS, *(name.lower() for name in allowed_hosts)}
        self._token = token

    async def __call__(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        response = self._intercept_request(request) or await call_next(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    def _intercept_request(self, request: Request) -> Response | None:
        """Return an error or a sign-in redirect, or None if `request` may proceed."""
        local_address, port = request.scope["server"]
        # This prevents DNS rebinding, by which a website could read the dashboard through a browser.
        if _parse_host_header(request) not in {local_address, *self._allowed_hosts}:
            return PlainTextResponse("This host name is not allowed. Add it with --page-name.\n", 400)
        if not self._token:
            return None
        cookie_name = f"fedge-{port}"
        if self._is_valid_token(request.query_params.get("token", "")):
            response = RedirectResponse("./", 303)  # This removes the token from the address bar.
            response.set_cookie(cookie_name, self._token, httponly=True, samesite="lax")
            return response
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_valid_token(bearer_token) or self._is_valid_token(request.cookies.get(cookie_name, "")):
            return None
        return HTMLResponse(rendering.render_sign_in(), 401, {"WWW-Authenticate": "Bearer"})

    def _is_valid_token(self, candidate: str) -> bool:
        return hmac.compare_digest(candidate.encode(), self._token.encode())


def _parse_host_header(request: Request) -> str | None:
    """Return the host name in the `Host` header, or None if the header is malformed."""
    header = request.headers.get("host", "")
    with suppress(ValueError):
        parts = urlsplit(f"//{header}")
        if parts.netloc == header and parts.username is None and parts.port != 0:
            return parts.hostname
    return None

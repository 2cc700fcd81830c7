"""The page at `/`. Its files are in `cluster/page/`, and hold no data."""

from pathlib import Path
from typing import Any

from fastapi import FastAPI
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from moeray.cluster.api.http.paths import PAGE_FILES

POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
HEADERS = {
    "content-security-policy": "; ".join(POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # or a link in a reply is looked up unclicked
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",  # or an upgrade would mix old modules with new
}


class _Files(StaticFiles):
    def file_response(self, *args: Any, **options: Any) -> Response:
        response = super().file_response(*args, **options)
        response.headers.update(HEADERS)
        return response


def add_page(app: FastAPI) -> None:
    files = _Files(directory=Path(__file__).parents[2] / "page")

    async def index(request: Request) -> Response:
        if request.scope["raw_path"].endswith(b"/"):
            return await files.get_response("index.html", request.scope)
        # The page's addresses are relative, and so is this: a proxy may have cut off a prefix.
        last = request.scope["raw_path"].rpartition(b"/")[2].decode("latin-1")
        return RedirectResponse("./" if last == "v1" else f"./{last}/")

    app.add_route("/", index, include_in_schema=False)
    app.mount(PAGE_FILES, files)

"""The page's files. Each has a route of its own, so no path is ever made from a request."""

from importlib.resources import files
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

PAGE = Path(__file__).parent / "page"

# Python's own table comes from the registry on Windows, where scripts are often plain text. No browser runs those.
MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}


def page_routes() -> list[Route]:
    own_files = [path for path in PAGE.rglob("*") if path.suffix in MEDIA_TYPES]
    return [
        _file_route("/", PAGE / "index.html"),
        _file_route("/plotly.min.js", Path(str(files("plotly") / "package_data" / "plotly.min.js"))),
        *(_file_route(f"/{path.relative_to(PAGE).as_posix()}", path) for path in own_files),
    ]


def _file_route(url_path: str, path: Path) -> Route:
    def send_file(request: Request) -> Response:
        response = StaticFiles().file_response(path, path.stat(), request.scope)  # 304 if the browser has it
        response.headers["Content-Type"] = MEDIA_TYPES[path.suffix]
        response.headers["Cache-Control"] = "no-cache"  # the browser asks each time, and so notices an upgrade
        return response

    return Route(url_path, send_file)

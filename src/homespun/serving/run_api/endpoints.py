"""The routes. A request's run is only ever looked up in the catalog, and only /stop writes anything."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass, replace
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from homespun.errors import InputError
from homespun.runs.panels import section_for
from homespun.serving.catalog import Catalog
from homespun.serving.run_api import shapes
from homespun.serving.run_api.charts import charts_of
from homespun.serving.run_api.comparison import FILTERS, comparison_page
from homespun.serving.run_api.data import DataReader
from homespun.serving.run_api.files import DAMAGE
from homespun.serving.run_api.listing import RowReader
from homespun.serving.run_api.overview import detail_of, samples_of, settings_table
from homespun.serving.run_api.watching import WatchedRuns

MAX_STEP = 2**53
POINTS = 1000  # in a line, unless the request says
MAX_POINTS = 4000
PAGE_ROWS = 20
MAX_PAGE_ROWS = 100


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def routes(catalog: Catalog) -> list[Route]:
    api = RunApi(catalog)

    def get(path: str, answer: Callable[[QueryParams], object]) -> Route:
        # Starlette runs a plain function on a thread, so that reading a long log holds up no other request.
        return Route(path, lambda request: _respond(lambda: answer(request.query_params)))

    async def stop(request: Request) -> Response:
        body = await request.body()
        return await run_in_threadpool(_respond, lambda: api.stop(body), 202)

    return [
        get("/runs", api.runs),
        get("/run", api.run),
        get("/series", api.series),
        get("/findings", api.findings),
        get("/samples", api.samples),
        get("/settings", api.settings),
        get("/data", api.data),
        get("/comparison", api.comparison),
        Route("/stop", stop, methods=["POST"]),
    ]


class RunApi:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._watched = WatchedRuns()
        self._data = DataReader()
        self._rows: dict[str, RowReader] = {}
        self._rows_lock = threading.Lock()

    def runs(self, query: QueryParams) -> dict[str, list[shapes.RunRow]]:
        return {"runs": [reader.row() for reader in self._readers().values()]}

    def run(self, query: QueryParams) -> shapes.RunDetail:
        reader = self._find(query.get("run"))
        with self._watched.get(reader.folder).history() as (history, _):
            return detail_of(reader.row(), reader.folder, history)

    def series(self, query: QueryParams) -> shapes.Series | None:
        """None if nothing has changed since the version that the request has."""
        folder = self._find(query.get("run")).folder
        first = _number(query, "first", default=0)
        last = _number(query, "last", default=MAX_STEP)
        count = _number(query, "points", default=POINTS, least=2, most=MAX_POINTS)
        with self._watched.get(folder).history() as (history, version):
            if query.get("since") == version:
                return None
            lines = history.points(first, last, count)
            planned_bytes = history.starts.latest.get("planned_bytes")
        section = section_for(folder.manifest().settings)
        return shapes.Series(version, section.title, charts_of(section, lines, planned_bytes))

    def findings(self, query: QueryParams) -> shapes.Findings:
        reader = self._find(query.get("run"))
        return self._watched.get(reader.folder).findings(is_running=reader.row().state == "running")

    def samples(self, query: QueryParams) -> shapes.Samples:
        folder = self._find(query.get("run")).folder
        step = _number(query, "step", default=MAX_STEP)
        with self._watched.get(folder).history() as (history, _):
            return samples_of(history, step)

    def settings(self, query: QueryParams) -> shapes.SettingsTable:
        readers = [self._find(name) for name in dict.fromkeys(query.getlist("run") or [""])]
        return settings_table({reader.name: reader.folder for reader in readers})

    def data(self, query: QueryParams) -> shapes.DataPage:
        folder = self._find(query.get("run")).folder
        return self._data.page(folder, _choice(query, "split", ("train", "validation")), *_paging(query))

    def comparison(self, query: QueryParams) -> shapes.ComparisonPage:
        folder = self._find(query.get("run")).folder
        return comparison_page(folder, _choice(query, "show", FILTERS), *_paging(query))

    def stop(self, body: bytes) -> shapes.RunRow:
        """The run notices the request, saves and ends. One that it never sees is removed when it next starts."""
        try:
            name = json.loads(body)["run"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Refusal(400, 'The body must be {"run": NAME}.') from None
        reader = self._find(name)
        row = reader.row()
        if row.state != "running":
            raise Refusal(409, f"{reader.name} is not running.")
        try:
            reader.folder.stop_request.touch(exist_ok=False)  # so that a link of that name is never followed
        except FileExistsError:
            pass
        except OSError as error:
            raise Refusal(
                409, f"Cannot write in {reader.folder.path}: {error.strerror}. Stop it with Ctrl-C."
            ) from None
        return replace(row, stopping=True)

    def _readers(self) -> dict[str, RowReader]:
        """One for each run that the catalog has now."""
        folders = self.catalog.runs()
        with self._rows_lock:
            self._rows = {name: self._rows.get(name) or RowReader(name, folder) for name, folder in folders.items()}
            return self._rows

    def _find(self, name: object) -> RowReader:
        if not (name and isinstance(name, str)):
            raise Refusal(400, "Name a run in `run`.")
        reader = self._readers().get(name)
        if reader is None:
            raise Refusal(404, f"This server has no run {name[:200]!r}.")
        reader.folder.manifest()  # raises unless this release can read it
        return reader


def _number(query: QueryParams, key: str, default: int, least: int = 0, most: int = MAX_STEP) -> int:
    try:
        number = int(query.get(key, default))
    except ValueError:
        number = least - 1
    if not least <= number <= most:
        raise Refusal(400, f"`{key}` must be a whole number from {least} to {most}.")
    return number


def _choice(query: QueryParams, key: str, choices: Sequence[str]) -> str:
    """The first is the default."""
    choice = query.get(key, choices[0])
    if choice not in choices:
        raise Refusal(400, f"`{key}` must be one of: {', '.join(choices)}.")
    return choice


def _paging(query: QueryParams) -> tuple[int, int]:
    return _number(query, "offset", default=0), _number(query, "limit", default=PAGE_ROWS, least=1, most=MAX_PAGE_ROWS)


def _respond(answer: Callable[[], object], status: int = 200) -> Response:
    try:
        result = answer()
    except Refusal as refusal:
        return _error(refusal.status, str(refusal))
    except InputError as error:
        return _error(409, str(error))
    except DAMAGE as error:
        return _error(409, f"The run's files cannot be read ({type(error).__name__}: {error}).")
    return Response(status_code=204) if result is None else _json(result, status)


def _error(status: int, message: str) -> Response:
    return _json({"error": {"message": message}}, status)


def _json(value: object, status: int) -> Response:
    """It is ASCII, since a user's text may hold half of a surrogate pair, which UTF-8 cannot."""
    text = json.dumps(value, default=_as_json, separators=(",", ":"))
    if "NaN" in text or "Infinity" in text:  # JSON has neither. Within a string, they stay as they are
        text = json.dumps(json.loads(text, parse_constant=lambda constant: None), separators=(",", ":"))
    return Response(text, status, media_type="application/json")


def _as_json(value: object) -> Any:
    return vars(value) if is_dataclass(value) else str(value)  # YAML gives dates, for one

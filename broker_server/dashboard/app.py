"""The dashboard's HTTP routes, all of which are read-only."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from broker_server.dashboard import rendering
from broker_server.dashboard.auth_middleware import AuthMiddleware
from broker_server.dashboard.charts import Chart, build_charts
from broker_server.dashboard.device_table import DeviceQuery, build_table_page
from broker_server.dashboard.prometheus import PrometheusCollector
from broker_server.monitoring.dashboard_launcher import TOKEN_VARIABLE
from broker_server.monitoring.status import HomeStatus
from broker_server.monitoring.status_reader import StatusReader
from fedge.errors import FedgeError


class _RequestHandlers:
    """The route handlers. None of them awaits, so only one request at a time uses the status reader."""

    def __init__(self, home: Path) -> None:
        self._reader = StatusReader(home)
        self._cached_charts: list[Chart] = []
        self._chart_cache_key: object = None

    async def get_index(self, request: Request) -> Response:
        """Return the complete HTML document, for the run that the query names or else the latest."""
        view = self._build_view(DeviceQuery(run=request.query_params.get("run", "")))
        sections = view.pop("sections")
        return HTMLResponse(rendering.render_document(view["title"], sections, {"live": True, **view}))

    async def get_view(self, request: Request) -> Response:
        """Return the JSON that refreshes an open dashboard, or status 400 for an invalid query."""
        try:
            query = msgspec.convert(dict(request.query_params), DeviceQuery, strict=False)
        except msgspec.ValidationError as error:
            return PlainTextResponse(f"{error}\n", 400)
        return _make_json_response(self._build_view(query))

    async def get_status(self, _: Request) -> Response:
        """Return the document that `fedge status --json` prints."""
        return _make_json_response(self._reader.read_status())

    async def get_metrics(self, _: Request) -> Response:
        """Return the metrics in the Prometheus text format."""
        collector = PrometheusCollector(self._reader.read_status())
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    def _build_view(self, query: DeviceQuery) -> dict[str, Any]:
        """Return the title, the HTML sections, the charts, and the device table for `query`."""
        status, run_name = _select_run(self._reader.read_status(), query.run)
        history = self._reader.read_history(run_name) if run_name else None
        runs = [history] if history else []
        chart_cache_key = [(run, len(run.round_metrics)) for run in runs]
        if chart_cache_key != self._chart_cache_key:
            self._cached_charts = build_charts(runs)
            self._chart_cache_key = chart_cache_key
        return {
            "title": history.label if history else "No run",
            "sections": rendering.render_sections(runs, status, is_live=True),
            "charts": self._cached_charts,
            "table": build_table_page(status, history, query),
        }


def create_app(home: Path, allowed_hosts: Sequence[str]) -> Starlette:
    """Return the dashboard application for `home`, which accepts requests to `allowed_hosts`."""
    handlers = _RequestHandlers(home)
    auth_middleware = AuthMiddleware(allowed_hosts, os.environ.get(TOKEN_VARIABLE, ""))
    return Starlette(
        routes=[
            Route("/", handlers.get_index),
            Route("/view", handlers.get_view),
            Route("/status.json", handlers.get_status),
            Route("/metrics", handlers.get_metrics),
        ],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=auth_middleware)],
        exception_handlers={FedgeError: _handle_read_error, OSError: _handle_read_error},
    )


def _select_run(status: HomeStatus, name: str) -> tuple[HomeStatus, str]:
    """Return `status` with the run `name` as its `run`, and that name. An empty `name` selects the latest.

    Only a listed name is accepted, so a request cannot name another directory.
    """
    statuses = {run.name: run for run in (status.run, *status.runs) if run}
    names = [*statuses, *(run.name for run in status.past_runs if run.has_files)]
    if name and name not in names:
        raise HTTPException(404, "This home has no such run. It may have been deleted.")
    name = name or next(iter(names), "")
    return msgspec.structs.replace(status, run=statuses.get(name)), name


def _make_json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def _handle_read_error(_: Request, error: Exception) -> Response:
    return PlainTextResponse(f"{error}\n", 503)

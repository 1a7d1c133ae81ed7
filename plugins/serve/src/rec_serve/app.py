"""The routes."""

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send
from swagger_ui_bundle import swagger_ui_path  # type: ignore[import-untyped]

from rec_serve.answers import Answers
from rec_serve.endpoints import Endpoints
from rec_serve.limits import Limits
from rec_serve.metrics import Metrics
from rec_serve.openapi import document
from rec_serve.watcher import Watcher


def create_app(watcher: Watcher, limits: Limits, metrics: Metrics, token: str | None) -> ASGIApp:
    async def health(request: Request) -> Response:
        """200 even with a rejected export, since restarting the server would lose the sound one."""
        problem = watcher.problem
        state: dict[str, object] = {"status": "stale" if problem else "ok"}
        if endpoints.is_authorized(request):
            state |= watcher.current.identity | ({"problem": problem} if problem else {})
        return JSONResponse(state)

    async def figures(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def schema(request: Request) -> Response:
        return JSONResponse(document(watcher.current, limits, token is not None))

    async def page(request: Request) -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="rec serve",
            swagger_js_url="static/swagger-ui-bundle.js",
            swagger_css_url="static/swagger-ui.css",
            swagger_favicon_url="static/favicon-32x32.png",
        )

    app, answers = FastAPI(openapi_url=None), Answers(limits, metrics)
    endpoints = Endpoints(watcher, limits, metrics, token)
    # Plain routes: the columns change with the model, and validating each row as a class would be slow.
    scoring = {
        "/v1/predict": endpoints.of("predict", answers.predict),
        "/v1/recommend": endpoints.of("recommend", answers.recommend),
        "/v1/similar": endpoints.of("similar", answers.similar),
    }
    for path, endpoint in scoring.items():
        app.add_route(path, endpoint, ["POST"])
    app.add_route("/healthz", health)
    app.add_route("/metrics", figures)
    app.add_route("/openapi.json", schema)
    app.add_route("/docs", page)
    app.mount("/static", StaticFiles(directory=swagger_ui_path))

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """The scoring endpoints answer their own errors, and so are spared the time of the middleware."""
        if scope.get("method") == "POST" and scope["path"] in scoring:
            response = await scoring[scope["path"]](Request(scope, receive))
            await response(scope, receive, send)
        else:
            await app(scope, receive, send)

    return dispatch

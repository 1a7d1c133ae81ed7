"""The HTTP server, its sessions and its faults."""

import itertools
import re
import threading
import traceback
from collections import defaultdict, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pyarrow as pa
from plugins.odps.server import catalogue, storage, tunnel
from plugins.odps.server.store import Refusal, Reply, Request, Table, levels

_TABLE = r"/projects/(?P<project>\w+)(?:/schemas/(?P<schema>\w+))?/tables/(?P<table>\w+)"
_STORAGE = f"/api/storage/v1{_TABLE}"
# The action, the method, the path, a query parameter that must be there, and the handler.
_ROUTES = [
    ("open", "POST", f"{_STORAGE}/sessions", None, storage.open_session),
    ("session", "GET", rf"{_STORAGE}/sessions/(?P<name>\w+)", None, storage.session),
    ("read", "GET", f"{_STORAGE}/data", None, storage.read),
    ("write", "POST", rf"{_STORAGE}/sessions/(?P<name>\w+)/data", None, storage.write),
    ("commit", "POST", f"{_STORAGE}/commit", None, storage.commit),
    ("open", "POST", _TABLE, "downloads", tunnel.open_session),
    ("read", "GET", _TABLE, "data", tunnel.read),
    ("session", "GET", _TABLE, "downloadid", tunnel.session),
    ("describe", "GET", _TABLE, None, catalogue.describe),
    ("ddl", "POST", r"/projects/(?P<project>\w+)/instances", None, catalogue.ddl),
    ("instance", "GET", r"/projects/\w+/instances/\w+", None, catalogue.instance),
    ("tunnel", "GET", r"/projects/\w+/tunnel", None, catalogue.tunnel_address),
    ("credentials", "GET", "/credentials", None, catalogue.credentials),
]


class Service:
    """Serves within a `with` block. It checks the key's id, but no signature."""

    KEY_ID, SECRET, TOKEN = "id-of-the-key", "secret-of-the-key", "token-of-the-key"
    LIFETIME = 24

    def __init__(self):
        self.tables, self.sessions, self.requests = {}, {}, []
        self.faults = defaultdict(deque)
        self.batch_rows = 50
        self.reorders = False
        """Whether each session has the rows in another order, as the real service may."""
        self.clock = 0
        """Hours, which pass only when a test says so."""
        self._names, self._lock, self._bugs = itertools.count(1), threading.Lock(), []
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.service = self
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
        assert not self._bugs, self._bugs[0]

    def environment(self):
        keys = {"ALIBABA_CLOUD_ACCESS_KEY_ID": self.KEY_ID, "ALIBABA_CLOUD_ACCESS_KEY_SECRET": self.SECRET}
        return {"ODPS_ENDPOINT": self.endpoint, **keys}

    def put(self, uri, rows):
        """Set the rows of a table or partition."""
        name, partition = _place(uri)
        keys = {key: "string" for key, _ in partition}
        table = self.tables.setdefault(name, Table(rows.schema, keys))
        table.set_rows(partition, rows)
        return table

    def rows(self, uri):
        name, partition = _place(uri)
        return self.tables[name].parts[partition]

    def fail(self, action, *faults):
        """Spoil the next requests for an action, one with each fault.

        A fault is an HTTP status; None, which spares a request; "cut", to hang up halfway through the reply;
        "lost", to do the work and hang up; or for a read "short" or "long", a sound stream of too few or too
        many rows.
        """
        self.faults[action].extend(faults)

    def asked(self, action):
        return [request for request in self.requests if request.action == action]

    def add(self, session):
        session.touched = self.clock
        self.sessions[name := f"s{next(self._names)}"] = session
        return name

    def session(self, name, table):
        if name not in self.sessions or self.sessions[name].table is not table:
            raise Refusal(404, "NoSuchObject", f"there is no session {name}")
        if self.clock - self.sessions[name].touched > self.LIFETIME:
            self.sessions[name].status = "EXPIRED"
        return self.sessions[name]

    def live(self, name, table):
        if (session := self.session(name, table)).status != "NORMAL":
            raise Refusal(400, "StatusConflict", f"the status is {session.status}")
        return session

    def snapshot(self, rows):
        turn = 37 * (len(self.sessions) + 1) % max(len(rows), 1) if self.reorders else 0
        return pa.concat_tables([rows.slice(turn), rows.slice(0, turn)])

    def served(self, request, rows, start, count):
        assert 0 <= start < start + count <= len(rows)
        rows = rows.slice(start, {"short": count // 2, "long": count + 1}.get(request.fault, count))
        request.rows = rows
        return rows

    def answer(self, request):
        for action, method, path, parameter, handler in _ROUTES:
            match = re.fullmatch(path, request.path)
            if match and method == request.method and parameter in (None, *request.query):
                with self._lock:
                    request.action = action
                    request.fault = self.faults[action].popleft() if self.faults[action] else None
                    self.requests.append(request)
                    try:
                        return self._handle(request, handler, match.groupdict())
                    except Refusal as refusal:
                        return refusal.reply
                    except Exception:
                        self._bugs.append(traceback.format_exc())
                        return Refusal(400, "InvalidArgument", self._bugs[-1]).reply
        return Reply(status=404)

    def _handle(self, request, handler, arguments):
        signed = request.headers.get("authorization", "")
        if request.action != "credentials" and not signed.startswith(f"ODPS {self.KEY_ID}:"):
            token = request.headers.get("authorization-sts-token")
            raise Refusal(401, "Unauthorized", f"cannot authenticate {signed} with the token {token}")
        if isinstance(request.fault, int):
            raise Refusal(request.fault, "Injected", f"a fault with the status {request.fault}")
        if "table" in arguments:
            schema = arguments.pop("schema") or request.query.get("curr_schema", "default")
            name = (arguments.pop("project"), schema, arguments["table"])
            if name not in self.tables:
                raise Refusal(404, "NoSuchObject", f"Table not found - {'.'.join(name)}")
            arguments["table"] = self.tables[name]
        return handler(self, request, **arguments)


def _place(uri):
    project, schema, table, spec = re.fullmatch(r"odps://(\w+)/tables/(?:(\w+)\.)?(\w+)(.*)", uri).groups()
    return (project, schema or "default", table), levels(spec)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 30

    def handle(self):
        with suppress(ConnectionError):  # Clients hang up, and are killed.
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, query, headers, self._body())
        reply = self.server.service.answer(request)
        body = reply.encoded()
        self.close_connection = request.fault in ("cut", "lost")
        if request.fault != "lost":
            self.send_response(reply.status)
            for name, value in (reply.headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if request.fault == "cut" else body)

    do_POST = do_GET

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def log_message(self, *arguments):
        pass

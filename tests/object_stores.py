"""S3 and OSS servers on loopback, for the real drivers. A test module imports the fixtures that it uses.

`s3` and `oss` give an empty `Bucket`, and `store` gives each in turn. They set the environment, so commands
that a test starts reach the same bucket.
"""

import base64
import hashlib
import os
import re
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest

KEY, SECRET = "made-up-key", "made-up-secret"
DROP = 0
"""In place of a status: the server hangs up without an answer."""
_CODES = {403: "AccessDenied", 500: "InternalError", 503: "ServiceUnavailable"}


@dataclass
class Request:
    method: str
    bucket: str
    key: str
    query: dict
    fetched: int = 0
    """The bytes of an object that the answer held."""


@dataclass
class Fault:
    status: int
    times: float
    when: object


@dataclass
class Bucket:
    """A bucket as its server sees it. `put`, `get` and `keys` make no request."""

    server: "Server"
    name: str
    requests: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    @property
    def uri(self):
        return f"{self.server.scheme}://{self.name}"

    @property
    def fetched(self):
        return sum(request.fetched for request in self.requests)

    def put(self, key, content):
        self.server.put(self.name, key, content)
        return f"{self.uri}/{key}"

    def get(self, key):
        return self.server.objects(self.name)[key]

    def keys(self):
        return sorted(self.server.objects(self.name))

    def fail(self, status=503, times=float("inf"), when=lambda request: True):
        """Answer the next requests that `when` picks with `status`, until `recover`."""
        self.faults.append(Fault(status, times, when))

    def recover(self):
        self.faults.clear()

    @contextmanager
    def outage(self, status=503, when=lambda request: True):
        self.fail(status, when=when)
        try:
            yield
        finally:
            self.recover()


class Server(ThreadingHTTPServer):
    """Counts requests and injects faults. A subclass gives the answers."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.buckets, self.lock = {}, threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *request):
        """A client that a test kills leaves a broken connection."""

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.create(name)
        self.buckets[name] = Bucket(self, name)
        return self.buckets[name]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *message):
        pass

    def serve(self):
        url = urlsplit(self.path)
        name, _, key = unquote(url.path)[1:].partition("/")
        request = Request(self.command, name, key, dict(parse_qsl(url.query, keep_blank_values=True)))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket = self.server.buckets.get(name) or Bucket(self.server, name)
        with self.server.lock:
            bucket.requests.append(request)
            if fault := next((f for f in bucket.faults if f.times > 0 and f.when(request)), None):
                fault.times -= 1
                status, headers, content = _error(fault.status, _CODES.get(fault.status, "Failed"))
            else:
                status, headers, content = self.server.answer(request, self.path, self.headers, body)
        if status == DROP:
            self.close_connection = True
            return
        if request.method == "GET" and key and status < 300:
            request.fetched = len(content)
        self.send_response_only(status)
        for header in ({"Content-Length": len(content)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        if request.method != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


def _error(status, code):
    content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
    # An answer to HEAD has no body, so OSS repeats the error in a header.
    return status, {"x-oss-request-id": "0", "x-oss-err": base64.b64encode(content).decode()}, content


class S3Server(Server):
    """moto."""

    scheme = "s3"

    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._client = create_backend_app("s3").test_client(use_cookies=False)
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        super().__init__()

    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",  # For deltalake.
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def create(self, bucket):
        self._backend.create_bucket(bucket, "us-east-1")

    def names(self):
        return set(self._backend.buckets)

    def put(self, bucket, key, content):
        with self.lock:
            self._backend.put_object(bucket, key, content)

    def objects(self, bucket):
        with self.lock:
            keys = self._backend.get_bucket(bucket).keys
            return {key: keys[key].value for key in keys}

    def answer(self, request, path, headers, body):
        answer = self._client.open(
            path, self.endpoint, method=request.method, headers=list(headers.items()), data=body
        )
        return answer.status_code, {name.title(): value for name, value in answer.headers}, answer.data


class OssServer(Server):
    """The part of OSS's REST API that ossfs uses. The key has no right to read a bucket's info."""

    scheme = "oss"

    def __init__(self):
        self._objects, self._uploads = {}, {}
        super().__init__()

    def environment(self):
        return {"OSS_ENDPOINT": self.endpoint, "OSS_ACCESS_KEY_ID": KEY, "OSS_ACCESS_KEY_SECRET": SECRET}

    def create(self, bucket):
        self._objects[bucket] = {}

    def names(self):
        return set(self._objects)

    def put(self, bucket, key, content):
        self._objects[bucket][key] = content

    def objects(self, bucket):
        with self.lock:
            return dict(self._objects[bucket])

    def answer(self, request, path, headers, body):
        if KEY not in headers.get("Authorization", "") or "bucketInfo" in request.query:
            return _error(403, "AccessDenied")
        if (objects := self._objects.get(request.bucket)) is None:
            return _error(404, "NoSuchBucket")
        key, query = request.key, request.query
        if "delete" in query:
            for name in re.findall("<Key>(.*?)</Key>", body.decode()):
                objects.pop(name, None)
            return _xml("DeleteResult", "")
        if not key:
            return _listing(objects, query)
        if "uploads" in query or "uploadId" in query:
            return self._multipart(objects, request, body)
        if "append" in query:
            if int(query["position"]) != len(objects.get(key, b"")):
                status, said, content = _error(409, "PositionNotEqualToLength")
                return status, said | {"x-oss-next-append-position": len(objects.get(key, b""))}, content
            objects[key] = objects.get(key, b"") + body
            return 200, {"x-oss-next-append-position": len(objects[key])}, b""
        if request.method == "DELETE":
            objects.pop(key, None)
            return 204, {}, b""
        if request.method == "PUT":
            if source := headers.get("x-oss-copy-source"):
                _, bucket, name = unquote(source).split("/", 2)
                if (body := self._objects[bucket].get(name)) is None:
                    return _error(404, "NoSuchKey")
            objects[key] = body
            return 200, _described(body), b""
        if (content := objects.get(key)) is None:
            return _error(404, "NoSuchKey")
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", "")):
            return 206, _described(content), content[int(span[1]) : int(span[2] or len(content)) + 1]
        return 200, _described(content), content

    def _multipart(self, objects, request, body):
        if "uploads" in request.query:
            self._uploads[upload := uuid.uuid4().hex] = {}
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{upload}</UploadId>")
        if (upload := request.query["uploadId"]) not in self._uploads:
            return _error(404, "NoSuchUpload")
        if request.method == "PUT":
            self._uploads[upload][request.query["partNumber"]] = body
            return 200, _described(body), b""
        parts = self._uploads.pop(upload)
        if request.method == "POST":
            objects[request.key] = b"".join(map(parts.get, re.findall(r"<PartNumber>(\d+)", body.decode())))
        return _xml("CompleteMultipartUploadResult", "")


@cache
def _tag(content):
    return f'"{hashlib.md5(content).hexdigest().upper()}"'


def _described(content):
    return {"ETag": _tag(content), "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


def _xml(tag, inner):
    return 200, {}, f"<{tag}>{inner}</{tag}>".encode()


def _listing(objects, query):
    prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), {}
    for key in filter(lambda key: key.startswith(prefix), objects):
        if delimiter and (end := key.find(delimiter, len(prefix))) >= 0:
            folder = key[: end + 1]
            entries[folder] = f"<CommonPrefixes><Prefix>{escape(folder)}</Prefix></CommonPrefixes>"
        else:
            entries[key] = (
                f"<Contents><Key>{escape(key)}</Key><Size>{len(objects[key])}</Size><Type>Normal</Type>"
                f"<ETag>{_tag(objects[key])}</ETag><StorageClass>Standard</StorageClass>"
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
            )
    names = sorted(name for name in entries if name > query.get("marker", ""))
    page = names[: int(query.get("max-keys") or 100)]
    more = f"<IsTruncated>true</IsTruncated><NextMarker>{escape(page[-1])}</NextMarker>" if page else ""
    end = more if page != names else "<IsTruncated>false</IsTruncated>"
    return _xml("ListBucketResult", end + "".join(map(entries.get, page)))


@cache
def _started(kind):
    return kind()


def _bucket(kind, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "OSS_", "ALIBABA_CLOUD_"))]:
        if name not in _set_by_fixtures:
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = _started(kind)
    for name, value in server.environment().items():
        _set_by_fixtures.add(name)
        monkeypatch.setenv(name, value)
    return server.new_bucket()


_set_by_fixtures = set()


@pytest.fixture
def s3(monkeypatch):
    return _bucket(S3Server, monkeypatch)


@pytest.fixture
def oss(monkeypatch):
    return _bucket(OssServer, monkeypatch)


@pytest.fixture(params=[S3Server, OssServer], ids=["s3", "oss"])
def store(request, monkeypatch):
    return _bucket(request.param, monkeypatch)

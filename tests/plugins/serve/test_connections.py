"""Clients that stall lose their connections."""

import socket
from contextlib import suppress

import pytest
from plugins.serve.served import ROWS, serving

POST = b"POST %b HTTP/1.1\r\nHost: a\r\nContent-Length: 100000\r\n\r\n{"
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(exports):
    with serving(exports("ranking"), upload_seconds=0.3, idle_seconds=1) as client:
        yield client


def read_until_closed(port, sent, trickle):
    """What the server answers. Meanwhile the client goes on sending `trickle`."""
    answer = b""
    with socket.create_connection(("127.0.0.1", port), timeout=0.05) as connection:
        connection.sendall(sent)
        for _ in range(600):
            try:
                with suppress(TimeoutError):
                    if not (more := connection.recv(1 << 16)):
                        return answer
                    answer += more
                connection.sendall(trickle)
            except ConnectionError:
                return answer
    pytest.fail("The connection was never closed.")


@pytest.mark.parametrize(
    ("sent", "trickle", "status"),
    [
        pytest.param(b"", b"", b"", id="silent"),
        pytest.param(b"GET /healthz HTTP/1.1\r\nX: ", b"a", b"", id="endless headers"),
        pytest.param(POST % b"/v1/predict", b"", b"408", id="half a body"),
        pytest.param(POST % b"/nowhere", b" ", b"404", id="a body after its answer"),
        pytest.param(HEALTH, b"", b"200", id="idle"),
        pytest.param(HEALTH, b"\r\n", b"200", id="blank lines"),
    ],
)
def test_a_stalled_connection_is_closed(impatient, sent, trickle, status):
    assert read_until_closed(impatient.port, sent, trickle)[9:12] == status
    assert len(impatient.scores({"rows": ROWS})["score"]) == len(ROWS)


def test_health_shows_no_detail_without_the_token(exports):
    with serving(exports("ranking"), token="sesame") as client:
        client.watcher.problem = "a cause"
        assert client.get("/healthz").json == {"status": "stale"}
        assert client.send("GET", "/healthz", Authorization="Bearer other").json == {"status": "stale"}
        health = client.send("GET", "/healthz", Authorization="Bearer sesame").json
        assert health.keys() == {"status", "step", "export_id", "export_time", "problem"}
        assert (health["status"], health["step"], health["problem"]) == ("stale", 2, "a cause")

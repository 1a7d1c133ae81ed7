"""Set REC_TEST_ODPS_PROJECT, with credentials, to run the tests that take `warehouse` on a real project."""

import os
import socket
import uuid

import pytest

os.environ["ALIBABA_CLOUD_ECS_METADATA_DISABLED"] = "true"  # Read when its package is imported.

REAL_PROJECT = os.environ.get("REC_TEST_ODPS_PROJECT")


@pytest.fixture(params=["odps", "odps_tunnel"])
def route(request):
    return request.param


@pytest.fixture
def sealed(monkeypatch, tmp_path):
    """No settings of the developer's, no default credential chain, and no host but this one."""
    from rec_odps import credentials, retries

    def no_chain():
        raise AssertionError("a test tried the default credential chain")

    monkeypatch.setattr("alibabacloud_credentials.provider.DefaultCredentialsProvider", no_chain)

    for name in list(os.environ):
        if name.startswith(("ODPS_", "ALIBABA_CLOUD_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("ALIBABA_CLOUD_ECS_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.002)
    resolve, strays = socket.getaddrinfo, []

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost", None):
            strays.append(host)
            raise AssertionError(f"a test tried to reach {host}")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    credentials._provider.cache_clear()
    yield
    assert not strays


@pytest.fixture
def service(sealed, monkeypatch):
    from plugins.odps.server import Service

    with Service() as service:
        for name, value in service.environment().items():
            monkeypatch.setenv(name, value)
        yield service


@pytest.fixture
def warehouse(request):
    """Tables in our server, or in the real project, where they are dropped afterwards."""
    if not REAL_PROJECT:
        yield Warehouse("shop", "", request.getfixturevalue("service"))
        return
    from rec_odps.address import addresses
    from rec_odps.connection import Connection

    real = Warehouse(REAL_PROJECT, f"rec_test_{uuid.uuid4().hex[:8]}_", None)
    yield real
    for address in addresses(",".join(real.named)):
        Connection(None, 60).project(address).delete_table(address.table, if_exists=True)


class Warehouse:
    def __init__(self, project, prefix, service):
        self._root, self._service, self.named = f"odps://{project}/tables/{prefix}", service, set()

    def uri(self, name):
        self.named.add(self._root + name.partition("/")[0])
        return self._root + name

    def put(self, name, rows):
        from plugins.odps.tables import write

        (self._service.put if self._service else write)(self.uri(name), rows)
        return self.uri(name)

    def rows(self, name):
        from plugins.odps.tables import read

        return (self._service.rows if self._service else read)(self.uri(name))

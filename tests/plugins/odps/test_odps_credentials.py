import logging
import multiprocessing
import sys
import traceback

import pytest
from plugins.odps.tables import numbers, read, reader, write

from rec import RecError

TABLE = "odps://shop/tables/clicks"


@pytest.fixture
def bare(service, monkeypatch):
    """The service with a table, and an environment that knows nothing of it."""
    service.put(TABLE, numbers(0, 3))
    for name in service.environment():
        monkeypatch.delenv(name)
    return service


def settings(service, key_id):
    return f"# keys\naccess_id={key_id}\naccess_key = {service.SECRET}\nend_point={service.endpoint}\n"


def test_without_an_endpoint_no_client_is_made(service, monkeypatch):
    monkeypatch.delenv("ODPS_ENDPOINT")
    monkeypatch.setattr("rec_odps.connection.ODPS", None)
    for use in (lambda: read(TABLE), lambda: read(TABLE, "odps_tunnel"), lambda: write(TABLE, numbers(0, 1))):
        with pytest.raises(RecError, match=r"(?s)no MaxCompute endpoint.*ODPS_ENDPOINT"):
            use()


def test_missing_credentials_and_files_are_named(bare, monkeypatch, tmp_path):
    monkeypatch.setenv("ODPS_ENDPOINT", bare.endpoint)
    with pytest.raises(RecError, match="no MaxCompute credentials"):
        read(TABLE)
    monkeypatch.setenv("ODPS_CONFIG_FILE_PATH", str(tmp_path / "absent.ini"))
    with pytest.raises(RecError, match=r"absent.ini: .* cannot be read"):
        read(TABLE)
    assert not bare.requests


def test_a_named_file_comes_before_variables_and_those_before_the_home_file(bare, monkeypatch, tmp_path):
    (tmp_path / ".odps_config.ini").write_text(settings(bare, bare.KEY_ID))
    assert read(TABLE) == numbers(0, 3)
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", "stranger")
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", "other")
    with pytest.raises(RecError, match="cannot authenticate"):
        read(TABLE)
    (tmp_path / "named.ini").write_text(settings(bare, bare.KEY_ID))
    monkeypatch.setenv("ODPS_CONFIG_FILE_PATH", str(tmp_path / "named.ini"))
    assert read(TABLE) == numbers(0, 3)


def test_a_tunnel_endpoint_is_used_as_given(service, route, monkeypatch):
    service.put(TABLE, numbers(0, 3))
    monkeypatch.setenv("ODPS_TUNNEL_ENDPOINT", service.endpoint)
    assert read(TABLE, route, quota_name="night") == numbers(0, 3)
    assert not service.asked("tunnel")


def test_forked_workers_do_not_ask_the_credential_server_again(bare, route, monkeypatch):
    monkeypatch.setenv("ODPS_ENDPOINT", bare.endpoint)
    monkeypatch.setenv("ALIBABA_CLOUD_CREDENTIALS_URI", f"{bare.endpoint}/credentials")
    source = reader(TABLE, route)
    for split in reader(TABLE, route).plan_splits(3):
        worker = multiprocessing.get_context("fork").Process(
            target=list, args=[source.read_split(split, None)]
        )
        worker.start()
        worker.join(60)
        assert worker.exitcode == 0
    assert [request.headers["authorization-sts-token"] for request in bare.asked("read")] == [bare.TOKEN] * 3
    assert len(bare.asked("credentials")) == 1


def test_other_sources_of_credentials_go_through_the_chain(bare, monkeypatch, tmp_path):
    from alibabacloud_credentials import provider

    monkeypatch.setenv("ODPS_ENDPOINT", bare.endpoint)
    monkeypatch.setenv("ALIBABA_CLOUD_CREDENTIALS_FILE", str(tmp_path / "profiles.ini"))
    with monkeypatch.context() as slim:
        slim.setitem(sys.modules, "alibabacloud_credentials", None)
        with pytest.raises(RecError, match=r"rec-odps\[credentials\]"):
            read(TABLE)
    keys = provider.StaticAKCredentialsProvider(access_key_id=bare.KEY_ID, access_key_secret=bare.SECRET)
    monkeypatch.setattr(provider, "DefaultCredentialsProvider", lambda: keys)
    assert read(TABLE) == numbers(0, 3)


def test_errors_and_logs_hold_no_secret(bare, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    caplog.set_level(logging.DEBUG, "odps.accounts")
    monkeypatch.setenv("ODPS_ENDPOINT", bare.endpoint)
    for name in ("ACCESS_KEY_ID", "ACCESS_KEY_SECRET", "TOKEN"):
        monkeypatch.setenv(f"ODPS_STS_{name}", f"hidden-{name}")
    for uri, message in [
        (TABLE, r"cannot authenticate ODPS \*\*\*"),
        ("odps://me:hidden@shop/tables/clicks", "not the URI"),
        (f"{TABLE}?access_key=hidden", "not the URI"),
    ]:
        with pytest.raises(RecError, match=message) as raised:
            read(uri)
        assert "hidden" not in "".join(traceback.format_exception(raised.value)) + caplog.text

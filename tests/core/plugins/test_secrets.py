import pytest

import rec


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("s3://me:pa/ss@bucket/key", "s3://bucket/key"),
        ("https://me:pa?ss@host/a.csv", "https://host/a.csv"),
        ("https://host:80/a@b.csv?sig=x&day=1", "https://host:80/a@b.csv?day=1"),
        ("abfs://container@account/a.csv", "abfs://container@account/a.csv"),
        ("kafka://a:1,b:2/t?sasl.password=x@tail", "kafka://a:1,b:2/t"),
        ("kafka://a:1,b:2/t?client.id=me@home", "kafka://a:1,b:2/t?client.id=me@home"),
        ("kafka://a:1?sasl.username=id&sasl.password=x@y&tail&group.id=g", "kafka://a:1?group.id=g"),
    ],
)
def test_a_uri_loses_its_credentials_and_nothing_else(uri, shown):
    assert rec.without_credentials(uri) == shown

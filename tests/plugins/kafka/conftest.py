import logging
import os

import pytest
from plugins.kafka.mock_cluster import MockCluster
from plugins.kafka.topics import Brokers


@pytest.fixture(scope="session")
def brokers():
    if address := os.environ.get("REC_TEST_KAFKA"):
        yield Brokers(address)
        return
    with MockCluster() as mock:
        # The client cannot read the mock's answer when it asks for the version.
        yield Brokers(f"kafka://{mock.servers}?broker.version.fallback=2.3", mock)


@pytest.fixture
def own_brokers():
    """A cluster for one test, whose unused faults then trouble no other."""
    with MockCluster() as mock:
        yield Brokers(f"kafka://{mock.servers}?broker.version.fallback=2.3", mock)


@pytest.fixture
def logged():
    """The plugin's log lines, which a run keeps from the root logger."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("rec.io.kafka")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
    logger.setLevel(logging.NOTSET)

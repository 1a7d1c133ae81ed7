"""librdkafka's mock cluster on loopback, in a process of its own so that no fork inherits its sockets."""

import ctypes
import importlib.metadata
import json
import subprocess
import sys


class MockCluster:
    """`call("broker_set_down", 1)` calls `rd_kafka_mock_broker_set_down`. It ends with the block."""

    def __enter__(self):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, text=True)
        self.servers = self._process.stdout.readline().strip()
        assert self.servers.startswith("127.0.0.1:")
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.communicate()

    def call(self, name, *arguments):
        print(json.dumps([name, *arguments]), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())


def _serve():
    files = importlib.metadata.files("confluent-kafka")
    library = ctypes.CDLL(str(next(file for file in files if file.name.startswith("librdkafka")).locate()))

    def pointer(name, *arguments):
        function = getattr(library, f"rd_kafka_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    settings = pointer("conf_new")
    library.rd_kafka_conf_set(settings, b"log_level", b"0", None, 0)
    cluster = pointer("mock_cluster_new", pointer("new", 0, settings, None, 0), 1)
    print(ctypes.string_at(pointer("mock_cluster_bootstraps", cluster)).decode(), flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        arguments = [each.encode() if isinstance(each, str) else ctypes.c_int64(each) for each in arguments]
        print(getattr(library, f"rd_kafka_mock_{name}")(cluster, *arguments), flush=True)


if __name__ == "__main__":
    _serve()

"""Calls to the service that readers and the writer share."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from odps import ODPS
from odps.apis.storage_api import Compression, StorageApiArrowClient

from rec import RecError
from rec_odps.address import Address
from rec_odps.credentials import find_login
from rec_odps.retries import Refused, retried

T = TypeVar("T")

OPEN_STORAGE_QUOTA = "pay-as-you-go"
COMPRESSIONS = {"lz4": Compression.LZ4_FRAME, "zstd": Compression.ZSTD, "none": Compression.UNCOMPRESSED}
_PATIENCE_SECONDS = 3600


class Connection:
    """Safe to share: pyodps keeps its sockets for each thread and process."""

    def __init__(self, quota_name: str | None, retry_seconds: float) -> None:
        self.login = find_login()
        self.quota_name = quota_name
        self._retry_seconds = retry_seconds
        self._projects: dict[str, ODPS] = {}

    def call(self, address: Address, request: Callable[[], T]) -> T:
        return retried(request, self._retry_seconds, str(address), self.login.scrubbed)

    def poll(self, address: Address, request: Callable[[], T], is_pending: Callable[[T], bool]) -> T:
        """The first reply that is not pending."""
        deadline, wait = time.monotonic() + _PATIENCE_SECONDS, 0.05
        while is_pending(reply := self.call(address, request)):
            if time.monotonic() > deadline:
                raise RecError("MaxCompute is still not ready after an hour", where=str(address))
            time.sleep(wait := min(2 * wait, 5))
        return reply

    def project(self, address: Address) -> ODPS:
        if address.project not in self._projects:
            self._projects[address.project] = ODPS(
                account=self.login.account,
                project=address.project,
                endpoint=self.login.endpoint,
                overwrite_global=False,
                rest_client_kwargs={"retry_enabled": False},
            )
        return self._projects[address.project]

    def table(self, address: Address) -> Any:
        return self.project(address).get_table(address.table, schema=address.schema)

    def storage(self, address: Address) -> StorageApiArrowClient:
        return StorageApiArrowClient(
            self.project(address),
            self.table(address),
            rest_endpoint=self.login.tunnel_endpoint,
            quota_name=self.quota_name,
        )

    def description(self, address: Address) -> Any:
        """The table, with its metadata as it is now."""

        def load() -> Any:
            table = self.table(address)
            table.reload()
            return table

        return self.call(address, load)

    def definition(self, address: Address) -> Any:
        """The table's columns and partition keys, as they are now."""
        return self.description(address).table_schema

    def fingerprint(self, address: Address) -> str | None:
        """When a table or partition was made and its rows last changed, if the service says.

        The size is no part of it, since the service merges small files by itself.
        """

        def load() -> str | None:
            part = self.table(address)
            part = part.get_partition(address.spec(",")) if address.partition else part
            part.reload()
            times = [part.creation_time, part.last_data_modified_time]
            # Many partitions are written in the same second, so the times alone would not tell them apart.
            return (
                " ".join([str(address), *(f"{each.timestamp():.0f}" for each in times)])
                if all(times)
                else None
            )

        try:
            return self.call(address, load)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return "missing"

    def has_partition(self, address: Address) -> bool:
        return bool(self.call(address, lambda: self.table(address).exist_partition(address.spec(","))))

    def partitions(self, address: Address, keys: list[str]) -> list[Address]:
        """What `address` covers of a table with these partition keys, in order of their values."""
        if address.keys != keys[: len(address.keys)]:
            raise wrong_keys(address, keys)
        if address.keys == keys:
            return [address]
        found = self.call(
            address,
            lambda: [
                tuple(each.partition_spec.items())
                for each in self.table(address).iterate_partitions(address.spec(",") or None)
            ],
        )
        if not found:
            raise RecError("there is no partition here", where=str(address), remedy="Check the URI.")
        return [replace(address, partition=partition) for partition in sorted(found, key=_by_value)]


def wrong_keys(address: Address, keys: list[str]) -> RecError:
    return RecError(
        f"the table is partitioned by {', '.join(keys)}" if keys else "the table has no partitions",
        where=str(address),
        remedy=f"End the URI in /{'/'.join(key + '=...' for key in keys)}."
        if keys
        else "Name only the table.",
    )


def _by_value(partition: tuple[tuple[str, str], ...]) -> list[tuple[float, str]]:
    """Hour 9 comes before hour 10."""
    return [(int(value) if value.isdecimal() else float("inf"), value) for _, value in partition]

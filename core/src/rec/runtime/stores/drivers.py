"""The store of a URI, and the requests to S3 and OSS, made with the clients that s3fs and ossfs set up."""

import os
import re
from typing import Any

import fsspec
from fsspec.asyn import sync
from fsspec.implementations.local import LocalFileSystem

from rec.errors import RecError
from rec.runtime.secrets import without_credentials
from rec.runtime.stores.buckets import BucketStore, Entry, Page
from rec.runtime.stores.store import Store

_LOGIN = re.compile(r"\w+://(?!arn:)([^/]*@|[^/]*:.*@)")


def store_of(uri: str) -> tuple[Any, str]:
    """What `fsspec.url_to_fs` gives, but with a `Store` in front of a remote driver."""
    scheme = uri.partition("://")[0]
    if kind := {"s3": S3, "s3a": S3, "oss": Oss}.get(scheme if "://" in uri else ""):
        if _LOGIN.match(uri):  # It would be taken for the bucket's name, which messages show.
            remedy = f"Leave the keys out. {kind.access_remedy}"
            raise RecError("a bucket's URI cannot hold keys", where=without_credentials(uri), remedy=remedy)
        store = kind(uri)
        return store, store._strip_protocol(uri)
    driver, path = fsspec.url_to_fs(uri)
    # An archive, or a web server without ranges, can only be read from its start.
    is_plain = isinstance(driver, LocalFileSystem) or "::" in uri or scheme in ("http", "https")
    return driver if is_plain else Store(uri), path


def open_file(uri: str) -> Any:
    """Open a local or remote file for reading."""
    store, path = store_of(uri)
    return store.open(path, "rb")


_s3_drivers: dict[int, Any] = {}
"""A fork must never free its parent's client. That would take its sockets off their shared poller."""


class S3(BucketStore):
    scheme = "s3"
    part_bytes = 50 << 20
    access_remedy = "Check the AWS credentials and their rights."

    @property
    def driver(self) -> Any:
        # Left to themselves, botocore and s3fs would repeat a request for minutes without a word.
        config = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        driver = fsspec.filesystem("s3", config_kwargs={"retries": {"total_max_attempts": 1}} | config)
        driver.retries = 1
        return _s3_drivers.setdefault(id(driver), driver)

    def _send(self, action: str, bucket: str, **fields: Any) -> Any:
        driver = self.driver
        return driver.call_s3(action, driver.req_kw, Bucket=bucket, **fields)

    def head(self, bucket: str, key: str) -> Entry:
        found = self._send("head_object", bucket, Key=key)
        return {"size": found["ContentLength"], "ETag": found.get("ETag")}

    def page(self, bucket: str, prefix: str, delimiter: str, most: int, after: str | None) -> Page:
        optional = {"Delimiter": delimiter, "ContinuationToken": after}
        fields = {name: value for name, value in optional.items() if value}
        found = self._send("list_objects_v2", bucket, Prefix=prefix, MaxKeys=most, **fields)
        files = found.get("Contents", [])
        return Page(
            [{"name": file["Key"], "size": file["Size"], "ETag": file.get("ETag")} for file in files],
            [folder["Prefix"] for folder in found.get("CommonPrefixes", [])],
            found.get("NextContinuationToken"),
        )

    def get_range(self, bucket: str, key: str, start: int, stop: int | None, tag: str | None) -> bytes:
        driver = self.driver
        fields = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
        fields |= {"IfMatch": _quoted(tag)} if tag else {}

        async def read() -> bytes:
            answer = await driver._call_s3("get_object", driver.req_kw, Bucket=bucket, Key=key, **fields)
            try:
                return bytes(await answer["Body"].read())
            finally:
                answer["Body"].close()

        return bytes(sync(driver.loop, read))

    def put_whole(self, bucket: str, key: str, content: bytes) -> None:
        self._send("put_object", bucket, Key=key, Body=content)

    def begin_upload(self, bucket: str, key: str) -> str:
        return str(self._send("create_multipart_upload", bucket, Key=key)["UploadId"])

    def put_part(self, bucket: str, key: str, upload: str, number: int, content: bytes) -> Any:
        part = self._send("upload_part", bucket, Key=key, UploadId=upload, PartNumber=number, Body=content)
        return {"PartNumber": number} | {
            name: part[name] for name in ("ETag", "ChecksumSHA256") if name in part
        }

    def end_upload(self, bucket: str, key: str, upload: str, parts: list[Any] | None) -> None:
        if parts:
            fields = {"Key": key, "UploadId": upload, "MultipartUpload": {"Parts": parts}}
            self._send("complete_multipart_upload", bucket, **fields)
        else:
            self._send("abort_multipart_upload", bucket, Key=key, UploadId=upload)


_OSS_VARIABLES = [
    ("OSS_ACCESS_KEY_ID", "OSS_ACCESS_KEY_SECRET", "OSS_SESSION_TOKEN"),
    ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET", "ALIBABA_CLOUD_SECURITY_TOKEN"),
]


class Oss(BucketStore):
    """ossfs appends at the wrong offset, reads no key variable, and takes a denial for absence."""

    scheme = "oss"
    part_bytes = 128 << 20
    access_remedy = "Check OSS_ACCESS_KEY_ID, OSS_ACCESS_KEY_SECRET and the key's rights."

    @property
    def driver(self) -> Any:
        configured = fsspec.config.conf.get("oss", {})
        endpoint = configured.get("endpoint") or os.environ.get("OSS_ENDPOINT")
        if not endpoint:
            remedy = "Set OSS_ENDPOINT, such as https://oss-cn-hangzhou.aliyuncs.com."
            raise RecError("no endpoint is set", where="oss://", remedy=remedy)
        for names in () if configured.get("key") else _OSS_VARIABLES:
            key, secret, token = map(os.environ.get, names)
            if key and not secret:
                raise RecError(f"{names[0]} is set, but {names[1]} is not", remedy="Set both.")
            if key:
                return fsspec.filesystem("oss", endpoint=endpoint, key=key, secret=secret, token=token)
        return fsspec.filesystem("oss", endpoint=endpoint)

    def _bucket(self, name: str) -> Any:
        try:
            return self.driver._get_bucket(name, connect_timeout=15)
        except FileNotFoundError:
            raise RecError("the bucket's name or the endpoint is not valid", where=f"oss://{name}") from None

    def head(self, bucket: str, key: str) -> Entry:
        found = self._bucket(bucket).head_object(key)
        return {"size": found.content_length, "ETag": found.etag}

    def page(self, bucket: str, prefix: str, delimiter: str, most: int, after: str | None) -> Page:
        found = self._bucket(bucket).list_objects(prefix, delimiter, after or "", most)
        files = [{"name": file.key, "size": file.size, "ETag": file.etag} for file in found.object_list]
        return Page(files, found.prefix_list, found.next_marker if found.is_truncated else None)

    def get_range(self, bucket: str, key: str, start: int, stop: int | None, tag: str | None) -> bytes:
        # Without the first header, OSS answers a range past the end with the whole object.
        headers = {"x-oss-range-behavior": "standard"} | ({"If-Match": _quoted(tag)} if tag else {})
        span = None if stop is None else (start, stop - 1)
        answer = self._bucket(bucket).get_object(key, byte_range=span, headers=headers)
        if len(content := answer.read()) < (answer.content_length or 0):
            raise ConnectionError("the answer was cut short")
        return bytes(content)

    def put_whole(self, bucket: str, key: str, content: bytes) -> None:
        self._bucket(bucket).put_object(key, content)

    def begin_upload(self, bucket: str, key: str) -> str:
        return str(self._bucket(bucket).init_multipart_upload(key).upload_id)

    def put_part(self, bucket: str, key: str, upload: str, number: int, content: bytes) -> Any:
        from oss2.models import PartInfo

        part = self._bucket(bucket).upload_part(key, upload, number, content)
        return PartInfo(number, part.etag, size=len(content), part_crc=part.crc)

    def end_upload(self, bucket: str, key: str, upload: str, parts: list[Any] | None) -> None:
        if parts:
            self._bucket(bucket).complete_multipart_upload(key, upload, parts)
        else:
            self._bucket(bucket).abort_multipart_upload(key, upload)


def _quoted(tag: str) -> str:
    return '"' + tag.strip('"') + '"'

"""A plugin with buckets on a real MinIO, and a proxy before it. Tests fill and read them with boto3."""

import http.client
import os
import shutil
import socket
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.support import servers
from tests.support.faults import contents


class TestBucket:
    __test__ = False

    def __init__(self, client):
        self.client, self.name = client, f"b{uuid.uuid4().hex[:12]}"
        client.create_bucket(Bucket=self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, folder, key):
        """Returns the URL of the copy."""
        for name, data in contents(folder).items():
            self.put(f"{key}/{name}", data)
        return self / key

    def objects(self, key):
        """What a listing tells of each object below the key, by its relative name."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=f"{key}/")
        return {found["Key"].removeprefix(f"{key}/"): found for page in pages for found in page.get("Contents", ())}

    def contents(self, key):
        read = self.client.get_object
        return {
            name: read(Bucket=self.name, Key=found["Key"])["Body"].read() for name, found in self.objects(key).items()
        }

    def download(self, key, folder):
        for name, data in self.contents(key).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


def set_cloud_variables(monkeypatch, variables):
    for name in [name for name in os.environ if name.startswith(servers.CLOUD_VARIABLES)]:
        monkeypatch.delenv(name)
    for name, value in (servers.NO_METADATA_SERVICE | variables).items():
        monkeypatch.setenv(name, value)


def pytest_configure():
    """A test that names a bucket by mistake gets a closed port here, not a cloud or its metadata service."""
    closed = f"http://{servers.CLOSED}"
    variables = servers.s3_variables(closed) | servers.azure_variables(closed) | {"STORAGE_EMULATOR_HOST": closed}
    set_cloud_variables(pytest.MonkeyPatch(), variables)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The endpoint, and a boto3 client for it."""
    if not shutil.which("minio"):
        pytest.skip("needs minio on the PATH; .ci/servers installs it")
    import boto3

    folder = tmp_path_factory.mktemp("minio")
    with servers.minio(folder) as endpoint:
        keys = {"aws_access_key_id": servers.KEY, "aws_secret_access_key": servers.SECRET}
        yield endpoint, boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
    shutil.rmtree(folder)


@pytest.fixture
def bucket(minio, monkeypatch):
    set_cloud_variables(monkeypatch, servers.s3_variables(minio[0]))
    return TestBucket(minio[1])


class Request(NamedTuple):
    method: str
    key: str  # of a listing, its prefix
    query: dict
    headers: dict

    @property
    def is_listing(self):
        return "list-type" in self.query


CUT_ANSWER, CUT_REQUEST, LOST_ANSWER = "half of the answer", "half of the request", "no answer"


def refusal(status, code, more=""):
    return status, f"<Error><Code>{code}</Code>{more}</Error>".encode()


class _Forward(BaseHTTPRequestHandler):
    """`server.fault(request)` gives None, a `refusal`, or one of the ways to cut the connection."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def forward(self):
        url, length = urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        query = {name: values[0] for name, values in parse_qs(url.query, keep_blank_values=True).items()}
        key = query.get("prefix", unquote(url.path).partition("/")[2].partition("/")[2])
        self.server.requests.append(request := Request(self.command, key, query, self.headers))
        fault = self.server.fault(request)
        body = self.rfile.read(length // 2 if fault == CUT_REQUEST else length)
        if fault == CUT_REQUEST or len(body) < length:
            return self.cut()
        if isinstance(fault, tuple):
            status, data = fault
            headers = [("Content-Length", len(data))]
        else:
            upstream = http.client.HTTPConnection(self.server.upstream, timeout=60)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            status, headers, data = answer.status, answer.getheaders(), answer.read()
            upstream.close()
            if answer.chunked:
                headers = [*(pair for pair in headers if pair[0] != "Transfer-Encoding"), ("Content-Length", len(data))]
        if fault == LOST_ANSWER:
            return self.cut()
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        data = b"" if self.command == "HEAD" else data
        self.server.bytes_sent += len(data)
        self.wfile.write(data[: len(data) // 2] if fault == CUT_ANSWER else data)
        return self.cut() if fault == CUT_ANSWER else None

    def cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class _Proxy(ThreadingHTTPServer):
    request_queue_size, block_on_close = 128, False

    def handle_error(self, *_):
        pass  # A client that was killed


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    """All requests of the product go through it, and are listed in `proxy.requests`."""
    with _Proxy(("127.0.0.1", 0), _Forward) as server:
        server.upstream, server.requests, server.bytes_sent = urlsplit(minio[0]).netloc, [], 0
        server.fault = lambda request: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def without_places(files):
    """An output's files, less those that name its source."""
    return {name: data for name, data in files.items() if name not in ("args.json", "mcore_bridge_manifest.json")}

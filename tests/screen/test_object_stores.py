"""A plate in a public bucket, served from the loopback interface."""

import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from toy import Toy, ingest

from opscorrect.io import object_stores


@pytest.fixture
def bucket(monkeypatch):
    """Serve the working directory. The first request for each chunk fails with 503, and an absent key gives 403."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            is_first = (self.command, self.path) not in requests
            requests.append((self.command, self.path))
            if not Path(self.translate_path(self.path)).is_file():
                self.send_status(403, "AccessDenied")
            elif is_first and self.path.endswith("/c/0/0/0"):
                self.send_status(503, "SlowDown")
            else:
                return super().send_head()

        def send_status(self, status, code):
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "AWS_ENDPOINT_URL": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(object_stores, "RETRY_DELAYS", (0, 0))
    monkeypatch.setitem(object_stores.fsspec.config.conf, "s3", {"endpoint_url": address})
    object_stores._open_filesystem.cache_clear()
    yield address, requests
    server.shutdown()
    server.server_close()
    object_stores._open_filesystem.cache_clear()


@pytest.mark.parametrize("protocol", ["http", "s3"])
def test_remote_plate_is_read_through_503_and_403_without_head_requests(bucket, protocol):
    address, requests = bucket
    toy = Toy.make(plates=("1",))
    toy.write_plates("bucket/{plate}.zarr", mask=None)
    toy.cells.to_csv("cells.csv", index=False)
    url = "s3://bucket/1.zarr" if protocol == "s3" else f"{address}/bucket/1.zarr"
    toy.check(ingest(url, cells="cells.csv", anonymous=True))
    assert not [path for method, path in requests if method == "HEAD" and "/c/" in path]

    shutil.rmtree("bucket/1.zarr/A/1/0/0/c")
    assert list(ingest(url, cells="cells.csv", anonymous=True, out="again").left_out.reason) == ["blank"] * 9

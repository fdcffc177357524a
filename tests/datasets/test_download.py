"""Downloads, from a server on the loopback interface only."""

import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from dakb_mm.datasets.download import DownloadSource, download_dataset
from dakb_mm.utils.errors import UserError


def make_archive(*names):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 4
            tar.addfile(member, io.BytesIO(b"bird"))
    return buffer.getvalue()


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    response = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(response["status"])
            self.send_header("Content-Length", len(response["body"]) + response["missing_bytes"])
            self.end_headers()
            self.wfile.write(response["body"])

    def make_source(body, md5=None, status=200, missing_bytes=0):
        response.update(body=body, status=status, missing_bytes=missing_bytes)
        return DownloadSource(
            "birds", f"http://127.0.0.1:{server.server_port}/b.tgz", md5, "birds", ""
        )

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield make_source
        server.shutdown()


def test_download_unpacks_directory_and_never_overwrites_it(serve, tmp_path):
    body = make_archive("birds/images/1.jpg", "attributes.txt")
    source = serve(body, hashlib.md5(body).hexdigest())
    assert (download_dataset(source, tmp_path) / "images" / "1.jpg").read_bytes() == b"bird"
    assert [path.name for path in tmp_path.iterdir()] == ["birds"]
    with pytest.raises(UserError, match="already exists"):
        download_dataset(source, tmp_path)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"body": make_archive("birds/1.jpg"), "md5": "0" * 32}, "MD5 hash"),
        ({"body": make_archive("birds/1.jpg"), "missing_bytes": 9}, "Connection broken"),
        ({"body": b"", "status": 404}, "404"),
        ({"body": b"<html>Sign in</html>"}, "could not be opened"),
        ({"body": make_archive("birds/1.jpg", "../../outside.txt")}, "outside the destination"),
    ],
    ids=["checksum", "truncated", "not found", "not an archive", "path traversal"],
)
def test_failed_download_leaves_no_files(serve, tmp_path, response, message):
    with pytest.raises(UserError, match=message):
        download_dataset(serve(**response), tmp_path)
    assert not any(tmp_path.iterdir())

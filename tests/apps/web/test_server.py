"""Tests the server that ``dakb label`` and ``dakb serve`` share."""

import http.client

import pytest

pytest.importorskip("flask", reason="the page extra is not installed")

from dakb_mm.apps.web.server import MAX_REQUEST_BYTES, create_base_app


def create_app(host):
    app = create_base_app(__name__, host)
    app.add_url_rule("/", "index", lambda: "", methods=["GET", "POST"])
    return app


def test_oversized_request_is_rejected_before_its_body_is_sent(start_server):
    url = start_server(create_app("127.0.0.1"))
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/", headers={"Content-Length": MAX_REQUEST_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize(
    ("bound_host", "host_header", "expected_status"),
    [
        ("::1", "[::1]:8766", 200),
        ("127.0.0.1", "192.0.2.7", 403),
        ("0.0.0.0", "192.0.2.7:8766", 200),
        ("0.0.0.0", "other.example", 403),
        ("lab.example", "lab.example:8766", 200),
    ],
)
def test_host_header_is_checked_against_the_bound_host(bound_host, host_header, expected_status):
    client = create_app(bound_host).test_client()  # This opens no socket.
    assert client.get("/", headers={"Host": host_header}).status_code == expected_status

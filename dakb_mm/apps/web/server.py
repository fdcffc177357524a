"""Creates the HTTP server, and a Flask app that rejects cross-site requests."""

import ipaddress
import logging
import socket
from typing import Any

import flask
import waitress
from werkzeug.exceptions import HTTPException

from ...utils.errors import UserError

MAX_REQUEST_BYTES = 50 * 10**6
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def open_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on ``host`` and ``port``. Port 0 selects any free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"cannot listen on {host}, port {port} ({error}): give another --port or --host"
        ) from error


def is_loopback(host: str) -> bool:
    """Return whether ``host`` is ``localhost`` or a loopback address."""
    address = _parse_ip_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _is_allowed_host(requested_host: str, bound_host: str) -> bool:
    """Guard against DNS rebinding, which works with a host name but not with an IP address."""
    if is_loopback(bound_host):
        return is_loopback(requested_host)
    allowed_names = ("localhost", bound_host.lower(), socket.gethostname().lower())
    return _parse_ip_address(requested_host) is not None or requested_host in allowed_names


def create_base_app(import_name: str, host: str) -> flask.Flask:
    """Create an app that accepts only same-origin requests and non-browser clients.

    Args:
        import_name: The module whose sibling ``static`` and ``templates`` directories are used.
            This package's templates are available too, and its static files under ``/shared``.
        host: The host that the server listens on, which determines the allowed Host headers.

    Returns:
        An app with no routes except the static files. It reports errors as ``{"error": ...}``.
    """
    app = flask.Flask(import_name)
    shared_files = flask.Blueprint(
        "shared",
        __name__,
        static_folder="static",
        static_url_path="/shared",
        template_folder="templates",
    )
    app.register_blueprint(shared_files)

    @app.before_request
    def reject_cross_site_request() -> None:
        request = flask.request
        name = request.host.lower()
        name = name[1:].partition("]")[0] if name.startswith("[") else name.partition(":")[0]
        if not _is_allowed_host(name, host):
            flask.abort(403, "the Host header is not allowed: use the address that dakb printed")
        is_cross_site = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        origin = f"{request.scheme}://{request.host}"
        # Any site may link to the page itself.
        if (is_cross_site and request.path != "/") or request.origin not in (None, origin):
            flask.abort(403, "requests from other sites are refused")

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_SECURITY_HEADERS)
        return response

    app.register_error_handler(
        HTTPException, lambda error: ({"error": error.description}, error.code)
    )
    app.register_error_handler(UserError, lambda error: ({"error": str(error)}, 400))
    app.register_error_handler(OSError, lambda error: ({"error": str(error)}, 500))
    return app


def create_server(app: flask.Flask, listener: socket.socket) -> Any:
    """Create a waitress server for ``app``, whose ``run`` method serves until interrupted."""
    # This logger would warn whenever thumbnail requests queue for a thread.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    return waitress.create_server(
        app, sockets=[listener], threads=8, max_request_body_size=MAX_REQUEST_BYTES + 1
    )

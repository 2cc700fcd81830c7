"""The HTTP port."""

import errno
import ipaddress
import socket

from moeray.workers.errors import UserError


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise port_in_use(port) from error
        raise UserError(
            f"Cannot listen on {host} port {port}: {error}. Check --host and --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit this
    return listener


def port_in_use(port: int | None) -> UserError:
    return UserError(
        f"Port {port} is already in use. Stop what holds it, or choose another --port."
    )


def url_of(host: str, port: int) -> str:
    """As seen from this host."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

"""Prometheus metrics and a health check, over plain HTTP. A service serves them only when it is asked to.

Nothing here may be derived from patients. So Prometheus's usual figures for a process, its CPU time and its memory,
are left out.
"""

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from threading import Thread

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.service import log
from clinmm.transport.tls import split_address


def gauge(name: str, text: str, value: float) -> Metric:
    return GaugeMetricFamily(f"clinmm_{name}", text, value)


def gauges(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    """Return a gauge with a value for each value of one label."""
    family = GaugeMetricFamily(f"clinmm_{name}", text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


@contextmanager
def monitored(
    address: str | None, metrics: Callable[[], Iterable[Metric]], is_healthy: Callable[[], bool]
) -> Iterator[None]:
    """Serve /metrics and /health at HOST:PORT, or at a bare PORT on loopback. With no address, serve nothing."""
    if address is None:
        yield
        return
    address = f"127.0.0.1:{address}" if address.isdigit() else address
    host, port = split_address(address)

    class Own(Collector):
        def collect(self) -> Iterable[Metric]:
            return metrics()

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        registry.register(Own())
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            try:
                if path == "/metrics":
                    super().do_GET()
                elif path == "/health":
                    self._answer(*((200, "ok") if is_healthy() else (503, "unhealthy")))
                else:
                    self._answer(404, "There are only /metrics and /health.")
            except ClinmmError:  # Its text stays on this machine, where `status` gives it.
                self._answer(503, "unhealthy")

        def _answer(self, status: int, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def handle_error(self, *request: object) -> None:
            log.warning("A request for metrics failed", exc_info=True)

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise ClinmmError(
            f"Cannot serve metrics on {address}: {error.strerror}. Give --metrics another port."
        ) from None
    with server:
        Thread(target=server.serve_forever, daemon=True).start()
        log.info("Serving /metrics and /health on %s", address)
        try:
            yield
        finally:
            server.shutdown()

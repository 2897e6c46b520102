"""The coordinator's Flower ServerApp."""

from collections.abc import Mapping

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from clinmm_server.coordinator import Coordinator
from clinmm_server.exchange import OnCharge, Sites


def server_app(coordinator: Coordinator, nodes: Mapping[str, int], on_charge: OnCharge | None = None) -> ServerApp:
    """Runs one study over any Grid. `nodes` gives each site's Flower node."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        coordinator.run(Sites(grid, coordinator.frozen.hash, nodes, on_charge))

    return app

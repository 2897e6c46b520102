from tests.network.conftest import deploy

__all__ = ["deploy"]

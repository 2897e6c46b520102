"""Private federated training of clinical models, validated at sites they never saw.

`Sites` holds the data, a `Study` says what to train, a `Run` has its results, and a `Model` predicts. Bad input raises
`ClinmmError`.

Examples
--------
>>> import clinmm
>>> sites = clinmm.Sites.from_frame(frame, site="hospital", subject="mrn", label="died")
>>> study = clinmm.Study.draft(sites).replace(privacy={"epsilon": 1}, training={"rounds": 3})
>>> run = study.simulate(sites)
>>> len(run.model.predict(frame)) == len(frame)
True
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from clinmm.runtime.errors import ClinmmError

__all__ = ["ClinmmError", "Model", "Run", "Sites", "Study"]

# Flower reads these when it is first imported, and clinmm contacts nothing that the user did not name.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
# gRPC looks names up as the rest of the system does, and leaves the wording of errors to clinmm.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

if TYPE_CHECKING:
    from clinmm.api.model import Model
    from clinmm.api.run import Run
    from clinmm.api.sites import Sites
    from clinmm.api.study import Study
else:

    def __getattr__(name: str) -> type:
        """Import a class when it is first used, so that `import clinmm` loads neither Polars nor torch."""
        if name not in __all__:
            raise AttributeError(f"module 'clinmm' has no attribute {name!r}")
        return getattr(import_module(f"clinmm.api.{name.lower()}"), name)

    def __dir__() -> list[str]:
        return sorted({*__all__, *(name for name in globals() if name.startswith("__"))})

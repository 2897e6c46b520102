"""The registry of encoders. A new one is a module in `clinmm.models` and a line here.

Of the encoders that other packages on this machine offer, only the metadata is read here, and none of their code.
"""

from importlib.metadata import EntryPoint, PackageNotFoundError, distribution, entry_points
from typing import NamedTuple

from clinmm.runtime.errors import ClinmmError

GROUP = "clinmm.encoders"


class Entry(NamedTuple):
    """What is known of a built-in encoder without importing it."""

    where: str
    """MODULE:CLASS. It is imported on use: torch-geometric alone takes over a second."""
    about: str
    """For a report's methods."""
    parts: tuple[str, ...] = ()
    """What `model.without` can switch off."""
    measurements: bool = False
    """Whether it reads `Inputs.measurements`, which are otherwise left empty."""
    method: str | None = None
    """The only method that fits it. With none, any method that trains a network does."""


ENCODERS = {
    "logistic": Entry("clinmm.models.logistic:Summaries", "A linear model of summaries of each feature"),
    "glm": Entry("clinmm.models.glm:Design", "A generalised linear model", method="glm"),
    "kstamm": Entry(
        "clinmm.models.kstamm:KSTAMM",
        "KSTAMM (attention across features, a time-aware LSTM, and attention across modalities)",
        ("cross_modal", "temporal_attention"),
    ),
    "mstgca": Entry(
        "clinmm.models.mstgca:MSTGCA",
        "MSTGCA (gated graph layers, causal attention over time, and attention across modalities)",
        ("cross_modal", "temporal_attention", "graph", "dynamic_graph"),
    ),
    "timegraph": Entry(
        "clinmm.models.timegraph:TimeGraph",
        "A time-feature graph (a graph network on each stay's times and features, and attention over its measurements)",
        ("nodes", "edges", "learned_fusion", "multi_head", "deep_graph"),
        measurements=True,
    ),
    "dhg4dp": Entry(
        "clinmm.models.dhg4dp:DHG4DP",
        "DHG4DP (hypergraph convolution over each visit's codes, transition attention, and a GRU across visits)",
        ("graph", "hypergraph", "transition", "symptoms", "temporal_attention"),
    ),
    "mskt": Entry(
        "clinmm.models.mskt:MSKT",
        "MSKT (four kernels across time steps, and a Transformer encoder)",
        ("kernels", "linear_kernel", "polynomial_kernel", "rbf_kernel", "matern_kernel", "temporal_attention"),
    ),
    "none": Entry("clinmm.models.logistic:Summaries", "No model", method="none"),
}


def reads_measurements(name: str) -> bool:
    """Whether an encoder gets single measurements. An installed one always does, so its code need not be asked."""
    return name not in ENCODERS or ENCODERS[name].measurements


def known_encoder(name: str) -> str:
    if name not in ENCODERS:
        raise ValueError(f"should be one of {', '.join(ENCODERS)}")
    return name


def installed_encoders() -> dict[str, list[str]]:
    """For each name, the packages that offer it, as NAME==VERSION."""
    found: dict[str, list[str]] = {}
    for entry in entry_points(group=GROUP):
        assert entry.dist
        found.setdefault(entry.name, []).append(f"{entry.dist.name}=={entry.dist.version}")
    return found


def entry_point(name: str, package: str) -> EntryPoint:
    """Return an encoder's entry point. Raises unless exactly this version is installed, and offers it."""
    title, _, version = package.partition("==")
    try:
        found = distribution(title)
    except PackageNotFoundError:
        cause = "which is not installed here"
    else:
        offered = found.entry_points.select(group=GROUP)
        if found.version == version and name in offered.names:
            return offered[name]
        cause = "whose copy here does not offer it" if found.version == version else f"but {found.version} is installed"
    raise ClinmmError(
        f"The encoder {name} comes from the package {title} {version}, {cause}. "
        "Get that version from the study's author, review its code, and install it beside clinmm."
    )

"""Encoders that other packages on this machine offer. Only their metadata is read here, and none of their code."""

from importlib.metadata import EntryPoint, PackageNotFoundError, distribution, entry_points

from clinmm.runtime.errors import ClinmmError

GROUP = "clinmm.encoders"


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

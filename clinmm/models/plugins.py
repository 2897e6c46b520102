"""A researcher's own encoder. This is the one place that imports code from outside clinmm on a study's word."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from clinmm.models.encoder import Encoder
from clinmm.models.inputs import Layout
from clinmm.runtime.errors import ClinmmError
from clinmm.study.encoders import entry_point
from clinmm.study.model import Model

_imported: dict[str, str] = {}
"""The version in which this process took each module."""


def installed_encoder(layout: Layout, options: Model) -> Encoder:
    """Import and build the encoder of the package that the study names."""
    assert options.package
    entry = entry_point(options.name, options.package)
    version = options.package.partition("==")[2]
    if _imported.setdefault(entry.module, version) != version:
        raise ClinmmError(f"{options.package} was installed while clinmm ran with another version. Restart clinmm.")
    with plugin_errors(options, "could not be built"):
        encoder = entry.load()(layout, options)
    if not isinstance(encoder, Encoder) or not isinstance(getattr(encoder, "width", None), int):
        raise ClinmmError(
            f"{title_of(options)} should be a subclass of clinmm.models.encoder.Encoder that sets its `width`."
        )
    return encoder


def title_of(options: Model) -> str:
    return f"The encoder {options.name} of {options.package}"


@contextmanager
def plugin_errors(options: Model, what: str) -> Iterator[None]:
    """Turns whatever the package raises into a message for its author, with the last line of it that ran."""
    try:
        yield
    except ClinmmError:
        raise
    except Exception as error:
        assert options.package
        root = entry_point(options.name, options.package).module.partition(".")[0]
        places = [
            f" at {frame.f_code.co_filename}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] == root
        ]
        cause = f"{type(error).__name__}{''.join(places[-1:])}: {' '.join(str(error).split())[:300]}"
        raise ClinmmError(f"{title_of(options)} {what} ({cause}). Its author must correct it.") from None

"""`clinmm knowledge`."""

from typing import Annotated

import typer

from clinmm.runtime.terminal import say

_SOURCES = "hpo, icd10cm, OBO files or a UMLS folder; or one file that this command wrote. By default, the first two."


def knowledge(
    sources: Annotated[list[str] | None, typer.Argument(metavar="[SOURCE]...", help=_SOURCES)] = None,
    vocabulary: Annotated[
        list[str] | None,
        typer.Option(metavar="SAB", help="UMLS sources to read. By default SNOMEDCT_US, ICD10CM, ICD9CM and HPO."),
    ] = None,
) -> None:
    """Embed ontologies on this machine, and print the table that names them in a study."""
    from clinmm.knowledge.readers import UMLS_VOCABULARIES
    from clinmm.knowledge.store import OPEN_SOURCES, install

    path = install(sources or OPEN_SOURCES, vocabulary or UMLS_VOCABULARIES)
    say(f"Wrote {path}. Another site can build the same, or give a copy of it to this command.", error=True)
    say(f'[knowledge]\nsha256 = "{path.stem}"')

"""`clinmm encoder`."""

from typing import Annotated

import typer

from clinmm.runtime.terminal import say


def encoder(
    source: Annotated[str, typer.Argument(metavar="NAME|FOLDER", help="A Hugging Face model, or a copy of one.")],
    revision: Annotated[str | None, typer.Option(help="The commit to download.")] = None,
) -> None:
    """Install an encoder of notes or images on this machine, and print the table that names it in a study."""
    from clinmm.pretrained.store import folder_of, install
    from clinmm.runtime.toml_writer import toml_text

    table = install(source, revision, "images" if "densenet" in source else "notes")
    say(f"Wrote {folder_of(table)}. A site with no internet can give a copy of it to this command.", error=True)
    say(toml_text({type(table).__name__.lower(): table.model_dump(exclude_none=True)}).strip())

"""`clinmm new`."""

from pathlib import Path
from typing import Annotated

import typer

from clinmm.runtime.errors import ClinmmError
from clinmm.runtime.terminal import Overwrite, say


def new(
    out: Annotated[Path, typer.Option(metavar="STUDY.toml", help="The file to write.")],
    built_in: Annotated[str | None, typer.Argument(metavar="[BUILT-IN]", help="The study to start from.")] = None,
    sites: Annotated[
        Path | None, typer.Option("--from", metavar="SITES", help="Draft the task and features from these sites' data.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --from: the label files to use, if the sites have several.")
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME", help="With --from: each class of the label, from best to worst."),
    ] = None,
    data_until: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="With --from: the day until which all were followed.")
    ] = None,
    followed_until: Annotated[
        str | None, typer.Option(metavar="CODE", help="With --from: each patient's last such event ends follow-up.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a commented study file to edit."""
    from clinmm.runtime.files import new_file
    from clinmm.study.file import draft_text

    if (labels or classes) and (built_in or not sites):
        flag = "--labels" if labels else "--class"
        raise ClinmmError(f"{flag} gives the task of a drafted study. Give it with --from, and with no built-in study.")
    follow_up = {key: text for key, text in (("data_until", data_until), ("followed_until", followed_until)) if text}
    if follow_up and not sites:
        raise ClinmmError("--data-until and --followed-until go with --from. Without it, set them under [task].")
    with new_file(out, overwrite=overwrite) as draft:
        if sites is None:
            text, remarks = draft_text(built_in or "demo"), list[str]()
        else:
            from clinmm.drafting import draft_study

            text, remarks = draft_study(sites, out.stem, built_in, labels, classes or (), follow_up)
        draft.write_text(text, encoding="utf-8")
    for remark in remarks:
        say(remark)
    say(f"Wrote {out}. Edit it, and then give it to `clinmm plan` or `clinmm simulate`.")

"""Putting the images that came with an export into the site's folder, so that they go wherever the site goes."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from clinmm.data.importers.cells import IMAGE_FILE

FOLDER = "images"
MOST_COPIED = 10 * 10**9
"""Bytes. A hard link takes none, but it needs the same disk."""
_IMAGE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|.{128}DICM", re.DOTALL)


class ImageFiles:
    """The images that lie within one of the `sources`, which are folders. Any other path is stored as it is."""

    def __init__(self, sources: Iterable[Path]) -> None:
        self._sources = list(dict.fromkeys(sources))
        self._counts = Counter[str]()

    def carry(self, events: pl.DataFrame, site: Path) -> pl.DataFrame:
        """Put these events' images into the site, and return the events with paths that start at its folder."""
        text, is_image = pl.col("text_value"), pl.col("code").cast(pl.String).str.starts_with("IMAGE//")
        if not events["text_value"].count():
            return events
        names = {}
        for path in events.filter(text.is_not_null(), is_image)["text_value"].unique().sort():
            image = Path(os.path.normpath(path))
            if name := self._name(image):
                self._place(image, site / name)
                names[path] = name.as_posix()
            else:
                self._counts["outside"] += 1
        return events.with_columns(text_value=pl.when(is_image).then(text.replace(names)).otherwise(text))

    def _name(self, path: Path) -> Path | None:
        for number, source in enumerate(self._sources, 1):
            if path.is_relative_to(source):
                return Path(FOLDER, str(number) if len(self._sources) > 1 else "", path.relative_to(source))
        return None

    def _place(self, image: Path, target: Path) -> None:
        if not os.path.isfile(image):  # noqa: PTH113 (Path raises on long text)
            self._counts["missing"] += 1
        elif not _is_image(image.resolve()):
            self._counts["other"] += 1
        elif not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                target.hardlink_to(image.resolve())
            except OSError:
                self._counts["bytes"] += image.stat().st_size
                if self._counts["bytes"] <= MOST_COPIED:
                    shutil.copyfile(image, target)
                else:
                    target.symlink_to(image.resolve())
                    self._counts["symbolic"] += 1

    def remarks(self) -> Iterator[str]:
        if count := self._counts["missing"]:
            yield f"Images whose file is not there: {count:,}. Put the files with the export, and import it again."
        if count := self._counts["other"]:
            yield f"Files that are named as images but are none, and were not put in the sites: {count:,}."
        if count := self._counts["outside"]:
            yield (
                f"Images outside the source's folder: {count:,}. They were not put in the sites, so their paths must "
                "hold wherever a site is used."
            )
        if count := self._counts["symbolic"]:
            yield (
                f"Images past the first {MOST_COPIED / 1e9:g} GB were not copied into the sites: {count:,}. They are "
                "symbolic links, so move a site with a tool that follows those, such as `rsync -aL`."
            )


def _is_image(path: Path) -> bool:
    """Whether a file is an image, by its name or its first bytes. A table or a DICOMDIR holds other sites' patients."""
    if re.search(IMAGE_FILE, path.name):
        return True
    try:
        with path.open("rb") as file:
            return path.name.upper() != "DICOMDIR" and bool(_IMAGE_START.match(file.read(132)))
    except OSError:
        return False

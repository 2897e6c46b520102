"""Putting the images that came with an export into the site's folder, so that they go wherever the site goes."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

FOLDER = "images"
MOST_COPIED = 10 * 10**9
"""Bytes. A hard link takes none, but it needs the same disk."""


class ImageFiles:
    """The images whose paths start at one of the `sources`, which are folders. Any other path is stored as it is."""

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
            if name := self._name(Path(path)):
                self._place(Path(path), site / name)
                names[path] = name.as_posix()
        return events.with_columns(text_value=pl.when(is_image).then(text.replace(names)).otherwise(text))

    def _name(self, path: Path) -> Path | None:
        for number, source in enumerate(self._sources, 1):
            if path.is_relative_to(source):
                parts = ["_up" if part == ".." else part for part in path.relative_to(source).parts]
                return Path(FOLDER, str(number) if len(self._sources) > 1 else "", *parts)
        return None

    def _place(self, image: Path, target: Path) -> None:
        if not os.path.isfile(image):  # noqa: PTH113 (Path raises on long text)
            self._counts["missing"] += 1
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
        if count := self._counts["symbolic"]:
            yield (
                f"Images past the first {MOST_COPIED / 1e9:g} GB were not copied into the sites: {count:,}. They are "
                "symbolic links, so move a site with a tool that follows those, such as `rsync -aL`."
            )

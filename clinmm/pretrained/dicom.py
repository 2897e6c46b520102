"""A DICOM file as a viewer first shows it, by the display pipeline of the standard (PS3.3 C.11).

pydicom decodes the pixels. Its own lookup tables and windows are not used: in 3.0 they index a table of 8-bit entries
with 8 bits, refuse a modality table of 12, and do not look into an enhanced file's functional groups.
"""

from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, pixels
from scipy.special import expit

from clinmm.pretrained.lossless_jpeg import PLUGIN, SYNTAXES
from clinmm.pretrained.picture import Picture, check_size, min_max_scaled


def render(content: bytes) -> Picture:
    """The middle frame, [height, width] or [height, width, 3], from 0 for black to 1 for white."""
    dataset = dcmread(BytesIO(content))
    check_size(dataset.Rows * dataset.Columns)
    index = int(dataset.get("NumberOfFrames") or 1) // 2
    plugin = PLUGIN if dataset.file_meta.TransferSyntaxUID in SYNTAXES else ""
    stored = pixels.pixel_array(dataset, index=index, decoding_plugin=plugin)
    padding = _padding(dataset, stored)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(stored, dataset)[..., :3]
        picture = _from_bits(colours, 8 if colours.max() < 256 else 16)
    elif stored.ndim == 3:
        picture = _from_bits(stored, dataset.BitsStored)
    else:
        picture = _grey(dataset, index, stored, padding)
        # A radiograph says both of these, and is inverted once.
        if dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE":
            picture = np.float32(1) - picture
    picture[padding] = 0
    return picture


def _grey(dataset: Dataset, index: int, stored: NDArray[Any], padding: NDArray[np.bool_]) -> Picture:
    """A greyscale frame: stored values go through the modality's transform, and then the window or VOI table."""
    modality = _of_frame(dataset, index, "PixelValueTransformationSequence")
    slope, intercept = _first(modality, "RescaleSlope") or 1, _first(modality, "RescaleIntercept") or 0
    if table := _table(modality, "ModalityLUTSequence"):
        values, is_signed = _looked_up(stored, table, dataset, is_signed=stored.dtype.kind == "i"), False
    else:
        values = stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)
        is_signed = stored.dtype.kind == "i" or min(slope, intercept) < 0

    interest = _of_frame(dataset, index, "FrameVOILUTSequence")
    if voi := _table(interest, "VOILUTSequence"):
        # Some scanners declare the 16 bits that an entry is stored in, and not those that the entries use.
        declared, used = voi.LUTDescriptor[2], int(_entries(voi, dataset).max()).bit_length()
        bits = max(used, 8 if declared == 16 else declared)
        return _from_bits(_looked_up(values, voi, dataset, is_signed=is_signed), bits)
    centre, width = _first(interest, "WindowCenter"), _first(interest, "WindowWidth")
    if centre is not None and width is not None and width > 0:
        return _windowed(values, centre, width, interest.get("VOILUTFunction"))
    if stored.dtype == np.uint8 and not table and (slope, intercept) == (1, 0):
        return _from_bits(stored, dataset.BitsStored)
    return min_max_scaled(values, ~padding)


def _windowed(values: Picture, centre: float, width: float, function: str | None) -> Picture:
    if function == "SIGMOID":
        return expit(4 * (values - np.float32(centre)) / np.float32(width))
    if function != "LINEAR_EXACT" and width >= 1:
        centre, width = centre - 0.5, width - 1
    if not width:
        return (values > centre).astype(np.float32)
    return ((values - np.float32(centre)) / np.float32(width) + np.float32(0.5)).clip(0, 1)


def _looked_up(values: NDArray[Any], table: Dataset, dataset: Dataset, *, is_signed: bool) -> Picture:
    """The values through a lookup table. Those beyond either end take the entry at that end."""
    entries, first = _entries(table, dataset), table.LUTDescriptor[1]
    places = np.nan_to_num(values.astype(np.float32)).round() - (_signed(first) if is_signed else first)
    return entries[places.clip(0, len(entries) - 1).astype(np.int32)]


def _entries(table: Dataset, dataset: Dataset) -> Picture:
    """The entries of a lookup table. Those of 8 bits come either one or two to a word."""
    count, data = table.LUTDescriptor[0] or 2**16, table.LUTData
    if isinstance(data, bytes):
        data = np.frombuffer(data, "<u2" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">u2")
    words = np.atleast_1d(data).astype("<u2")
    is_packed = table.LUTDescriptor[2] == 8 and len(words) == (count + 1) // 2
    return (words.view(np.uint8) if is_packed else words)[:count].astype(np.float32)


def _padding(dataset: Dataset, stored: NDArray[Any]) -> NDArray[np.bool_]:
    """A mask [height, width] of the pixels that only fill the frame, such as those around a CT's circle."""
    for kind in ("", "Float", "DoubleFloat"):
        value, limit = (dataset.get(f"{kind}PixelPadding{end}") for end in ("Value", "RangeLimit"))
        if value is not None and stored.ndim == 2:
            ends = [_signed(end) if stored.dtype.kind == "i" else end for end in (value, limit) if end is not None]
            return ((stored >= min(ends)) & (stored <= max(ends))) | ~np.isfinite(stored)
    return np.zeros(stored.shape[:2], bool) if stored.ndim == 3 else ~np.isfinite(stored)


def _of_frame(dataset: Dataset, index: int, group: str) -> Dataset:
    """Where a frame's attributes are: in its own functional group, in the shared one, or else in the file itself."""
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    for groups in (*own, *(dataset.get("SharedFunctionalGroupsSequence") or [])):
        if items := groups.get(group):
            return items[0]
    return dataset


def _table(attributes: Dataset, sequence: str) -> Dataset | None:
    tables = attributes.get(sequence) or []
    return next((each for each in tables if each.get("LUTDescriptor") and each.get("LUTData")), None)


def _first(attributes: Dataset, name: str) -> float | None:
    """The first number of an attribute that may have several, or None if it is empty."""
    if name not in attributes or (element := attributes[name]).is_empty:
        return None
    return float(element.value[0] if element.VM > 1 else element.value)


def _signed(word: int) -> int:
    """The signed value of a 16-bit number that was written, or read, as unsigned."""
    return word - 2**16 if word >= 2**15 else word


def _from_bits(values: NDArray[Any], bits: int) -> Picture:
    """Unsigned integers of so many bits, scaled to lie from 0 to 1."""
    return values.astype(np.float32) / np.float32(2**bits - 1)

"""Decoding PNG, JPEG and DICOM files, and the encoders of images."""

import math
from io import BytesIO
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from clinmm.pretrained.densenet import densenet121
from clinmm.pretrained.embedder import Embedder, UnreadableError, Vector, length, require_extra
from clinmm.pretrained.picture import check_size, min_max_scaled
from clinmm.runtime.compute import device
from clinmm.runtime.errors import ClinmmError

Regions = NDArray[np.float32]
"""A number for each cell of a square grid over an image, from its top left."""
_WHITE = np.float32(255)


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"


def decode(content: bytes, side: int) -> NDArray[np.float32]:
    """The image as [3, side, side], from 0 for black to 1 for white. It is resized, since a crop would lose edges."""
    try:
        planes = np.atleast_3d(_dicom(content) if is_dicom(content) else _png_or_jpeg(content)).transpose(2, 0, 1)
        resized = [Image.fromarray(plane).resize((side, side), Image.Resampling.BICUBIC) for plane in planes]
        return np.broadcast_to(np.array(resized, np.float32), (3, side, side)).clip(0, 1)
    except UnidentifiedImageError:
        raise UnreadableError("not a PNG, JPEG or DICOM file") from None
    except Exception as error:  # Decoders raise many kinds, and one file must not stop a site.
        raise UnreadableError(" ".join(str(error).split())[:200]) from None


def _png_or_jpeg(content: bytes) -> NDArray[np.float32]:
    with Image.open(BytesIO(content), formats=("PNG", "JPEG")) as stored:
        check_size(stored.width * stored.height)
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Sixteen bits, of which scanners often use only 10 or 12.
            return min_max_scaled(np.asarray(image, np.float32))
        return np.asarray(image if image.mode == "L" else image.convert("RGB"), np.float32) / _WHITE


def _dicom(content: bytes) -> NDArray[np.float32]:
    require_extra("images", "pydicom")
    from clinmm.pretrained.dicom import render

    return render(content)


def thumbnail(width: int) -> Embedder[Regions]:
    """An embedder that gives an image's grey pixels, as a small square, less their mean."""
    side = math.isqrt(width)
    if side**2 != width:
        raise ClinmmError(f"images.width is {width}, but a thumbnail's is a square number, such as 144.")

    def read(content: bytes) -> NDArray[np.float32]:
        grey = decode(content, side).mean(0).flatten()
        return grey - grey.mean()

    def shares(content: bytes, slope: Vector) -> Regions:
        pixels = read(content)
        return (slope * pixels / length(pixels)).reshape(side, side)

    return Embedder(read, shares)


def densenet(folder: Path, side: int) -> Embedder[Regions]:
    """An embedder that runs the DenseNet-121 in `folder` on images resized to this side."""
    require_extra("images", "pydicom")
    try:
        stored = safetensors.torch.load_file(folder / "model.safetensors")
        weights = {
            name: each.float().contiguous(memory_format=torch.channels_last) if each.dim() == 4 else each.float()
            for name, each in stored.items()
        }
        densenet121(weights, torch.zeros(1, 3, 32, 32))
    except (safetensors.SafetensorError, KeyError, RuntimeError):
        raise ClinmmError(f"{folder}: not the weights of a DenseNet-121 as timm names them. Name another.") from None
    weights = {name: each.to(device()) for name, each in weights.items()}

    @torch.inference_mode()
    def feature_map(content: bytes) -> torch.Tensor:
        return densenet121(weights, torch.from_numpy(decode(content, side))[None].to(device()))

    def read(content: bytes) -> Vector:
        return feature_map(content).mean((2, 3))[0].cpu().numpy()

    def shares(content: bytes, slope: Vector) -> Regions:
        """Return the class activation map."""
        cells = feature_map(content)[0].cpu().numpy()
        return (slope[:, None, None] * cells).sum(0) / length(cells.sum((1, 2)))

    return Embedder(read, shares)

"""A pydicom plugin that decodes JPEG Lossless and JPEG-LS, with libjpeg-turbo and CharLS from imagecodecs.

pydicom's own plugins for JPEG Lossless are under the GPL (libjpeg), or end the process on a damaged file (GDCM).
"""

import math

import numpy as np
from pydicom import pixels, uid
from pydicom.pixels.decoders.base import DecodeRunner

from clinmm.pretrained.embedder import UnreadableError, require_extra

PLUGIN = "clinmm"
SYNTAXES = (uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes)
_END_OF_IMAGE = b"\xff\xd9"


def is_available(syntax: str) -> bool:
    """Whether the plugin decodes this transfer syntax, which pydicom asks."""
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """The samples of one frame, pixel by pixel and in their stored colour space."""
    require_extra("images", "imagecodecs")
    import imagecodecs

    if _END_OF_IMAGE not in frame:  # libjpeg would make up the rest.
        raise UnreadableError("the compressed image is cut short")
    is_colour = runner.samples_per_pixel > 1
    shape = (runner.rows, runner.columns, 3) if is_colour else (runner.rows, runner.columns)
    room = np.empty(2 * math.prod(shape), np.uint8).data  # A frame that claims to be larger is refused unread.
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        samples = imagecodecs.jpegls_decode(frame, out=room)  # type: ignore[arg-type]
        # The sign is in the last stored bit, even where the frame has room for more.
        runner.set_option("jls_precision", min(runner.get_option("jls_precision"), runner.bits_stored))
    else:
        space = "RGB" if is_colour else None
        samples = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space, out=room)  # type: ignore[arg-type]
    if samples.shape != shape:
        raise UnreadableError("the compressed image does not have the size that the file gives")
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return samples.tobytes()


for _syntax in SYNTAXES:
    pixels.get_decoder(_syntax).add_plugin(PLUGIN, (__name__, decode_frame.__name__))

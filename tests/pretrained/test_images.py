from contextlib import suppress

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from clinmm.pretrained.densenet import densenet121
from clinmm.pretrained.embedder import UnreadableError
from clinmm.pretrained.images import decode
from tests.pretrained.tiny import densenet_modules, dicom, picture, saved

GREY = picture()
COLOUR, WIDE = np.stack([GREY] * 3, -1), GREY.astype(np.uint16) * 16
TURNED = Image.Exif()
TURNED[0x0112] = 6
SAME_PICTURE = {
    "RGB PNG": saved(COLOUR),
    "RGBA PNG": saved(np.dstack([COLOUR, np.full_like(GREY, 255)])),
    "12 bits in a 16-bit PNG": saved(WIDE),
    "JPEG": saved(GREY, "JPEG", quality=98),
    "JPEG stored on its side": saved(np.rot90(GREY), "JPEG", quality=98, exif=TURNED),
    "DICOM": dicom(GREY),
    "RGB DICOM": dicom(COLOUR, "RGB"),
    "16-bit DICOM": dicom(WIDE),
    "inverted DICOM": dicom(4080 - WIDE, "MONOCHROME1"),
    "rescaled DICOM": dicom(4080 - WIDE, RescaleSlope=-1, RescaleIntercept=3000),
    "DICOM of three frames": dicom(np.stack([picture(1), GREY, picture(2)])),
}


@pytest.mark.parametrize("form", SAME_PICTURE)
def test_a_picture_is_the_same_in_every_format(form):
    assert np.abs(decode(SAME_PICTURE[form], 32) - decode(saved(GREY), 32)).max() < 0.02


def test_a_picture_runs_from_black_to_white_and_is_not_cropped():
    edged = np.zeros((32, 64), np.uint8)
    edged[:, -8:] = 255
    assert decode(saved(edged), 32)[:, :, [0, 16, 31]].mean((0, 1)).tolist() == [0, 0, 1]


def test_a_dicom_file_is_shown_through_its_window():
    shown = decode(dicom(WIDE[:32, :32].copy(), WindowCenter=2000, WindowWidth=1001), 32)[0]
    assert shown == pytest.approx(((WIDE[:32, :32] - 1499.5) / 1000).clip(0, 1), abs=1e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a PNG, JPEG or DICOM"),
        (saved(GREY, "GIF"), "not a PNG, JPEG or DICOM"),
        (saved(GREY)[:200], "truncated"),
        (dicom(GREY)[:-200], "less than expected"),
        (dicom(GREY, Rows=60_000, Columns=60_000), "limit of 80,000,000 pixels"),
    ],
    ids=["empty", "gif", "cut png", "cut dicom", "huge"],
)
def test_a_bad_file_is_named_as_such(content, message):
    with pytest.raises(UnreadableError, match=message):
        decode(content, 32)


def test_a_png_over_the_limit_is_not_decoded(monkeypatch):
    monkeypatch.setattr("clinmm.pretrained.picture.MOST_PIXELS", 100)
    with pytest.raises(UnreadableError, match="limit of 100 pixels"):
        decode(saved(GREY), 32)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(SAME_PICTURE)), st.integers(0, 600), st.binary(min_size=1, max_size=4))
def test_a_damaged_file_is_a_picture_or_unreadable(form, at, damage):
    whole = SAME_PICTURE[form]
    with suppress(UnreadableError):
        assert decode(whole[:at] + damage + whole[at + len(damage) :], 32).shape == (3, 32, 32)


@torch.no_grad()
def test_densenet_equals_its_layers_applied_in_turn():
    network, batch = densenet_modules(), torch.rand(2, 3, 64, 64)
    layers = network["features"]
    x = (batch - torch.tensor([0.485, 0.456, 0.406])[:, None, None]) / torch.tensor([0.229, 0.224, 0.225])[
        :, None, None
    ]
    x = F.max_pool2d(layers.norm0(layers.conv0(x)).relu(), 3, 2, 1)
    for name, part in list(layers.items())[2:-1]:
        if name.startswith("transition"):
            x = F.avg_pool2d(part.conv(part.norm(x).relu()), 2)
            continue
        for each in part.values():
            x = torch.cat([x, each.conv2(each.norm2(each.conv1(each.norm1(x).relu())).relu())], 1)
    expected = layers.norm5(x).relu()
    assert torch.allclose(densenet121(network.state_dict(), batch), expected, atol=1e-5)
    assert not torch.allclose(expected[0], expected[1], atol=1e-5)

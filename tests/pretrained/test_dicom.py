from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, dcmread, pixels
from pydicom.encaps import encapsulate
from pydicom.uid import ImplicitVRLittleEndian, JPEGLossless, JPEGLosslessSV1, JPEGLSLossless, JPEGLSNearLossless

from clinmm.pretrained.dicom import render
from clinmm.pretrained.embedder import UnreadableError
from clinmm.pretrained.images import decode
from tests.pretrained.tiny import dicom

CASES, SAMPLES = Path(__file__).parent.parent / "cases/dicom", Path(pydicom.__file__).parent / "data/test_files"
RAMP = [0, 1 / 3, 2 / 3, 1]
TWELVE_BITS = np.array([[0, 1365, 2730, 4095]], np.uint16)


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def table(entries, bits, first=0, stored_as="<u2"):
    (dataset,) = item()
    dataset.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    if stored_as:
        dataset.add_new("LUTData", "OW", np.asarray(entries).astype(stored_as).tobytes())
    else:
        dataset.add_new("LUTData", "US", [int(entry) for entry in entries])
    return [dataset]


def row(values, kind=np.uint16, shown_as="MONOCHROME2", **tags):
    return render(dicom(np.array(values, kind, ndmin=2), shown_as, **tags))[0].tolist()


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "window-undone": [0.40, 0.45, 0.48, 0.50],
        "window-undone-8bit": [0.39, 0.43, 0.47, 0.51],
        "voi-lut-8": RAMP,
        "enhanced-window": [0, 0.25, 0.5, 1],
        "padding": [0, 0, 0.5, 1],
        "control-8bit": [0.39, 0.43, 0.47, 0.51],
        "control-mono1": RAMP[::-1],
        "control-rle": RAMP,
        "control-voi-lut-12": RAMP,
        "control-window": [0, 0.5, 1, 1],
    }.items(),
)
def test_each_case_has_its_right_values(name, expected):
    found = decode((CASES / f"{name}.dcm").read_bytes(), 4)
    assert found == pytest.approx(np.broadcast_to(expected, (3, 4, 4)), abs=0.005)


@given(
    st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
    st.integers(-1200, 3000),
    st.sampled_from([1, 2, 80, 400, 4096]),
    st.sampled_from([0.5, 1, 2]),
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_window_is_pydicoms(function, centre, width, slope):
    tags = {"WindowCenter": [centre, 5], "WindowWidth": [width, 9], "RescaleSlope": slope, "RescaleIntercept": -1024}
    content = dicom(np.arange(4096, dtype=np.uint16).reshape(64, 64), VOILUTFunction=function, **tags)
    dataset = dcmread(BytesIO(content))
    theirs = pixels.apply_windowing(pixels.apply_modality_lut(dataset.pixel_array, dataset), dataset)
    assert np.allclose(render(content), (theirs + 1024) / (65535 * slope), atol=1e-5)


@pytest.mark.parametrize("bits", range(8, 17))
@pytest.mark.parametrize("stored_as", ["<u2", None])
def test_a_table_of_any_depth_keeps_its_own_range(bits, stored_as):
    entries = np.linspace(0.2, 0.8, 4096) * (2**bits - 1)
    found = row(TWELVE_BITS, VOILUTSequence=table(entries, bits, stored_as=stored_as), WindowCenter=1, WindowWidth=2)
    assert found == pytest.approx([0.2, 0.4, 0.6, 0.8], abs=0.005)


@pytest.mark.parametrize(
    "tags",
    [
        {"VOILUTSequence": table(np.arange(4096) // 16, 8, stored_as="u1")},
        {"VOILUTSequence": table(np.arange(4096), 16)},
        {"VOILUTSequence": table(np.arange(2**16).clip(max=4095), 12)},
        {"VOILUTSequence": table(np.arange(4096), 12, -1024), "RescaleSlope": 1, "RescaleIntercept": -1024},
        {"VOILUTSequence": table(np.arange(4096), 12, 64512), "RescaleSlope": 1, "RescaleIntercept": -1024},
        {"ModalityLUTSequence": table(np.arange(4096) // 2, 12), "WindowCenter": 1024, "WindowWidth": 2048},
        {"VOILUTSequence": item(LUTExplanation="empty"), "WindowCenter": None, "WindowWidth": None},
        {"WindowCenter": 0, "WindowWidth": 0},
    ],
    ids=["two to a word", "declared wider", "65,536", "negative", "unsigned negative", "modality", "empty", "no width"],
)
def test_tables_and_windows_as_scanners_write_them(tags):
    assert row(TWELVE_BITS, **tags) == pytest.approx(RAMP, abs=0.005)


def test_a_table_is_read_alike_where_the_file_does_not_say_its_types():
    tags = {"VOILUTSequence": table(np.arange(2048, 4096), 12, -1000), "RescaleSlope": 1, "RescaleIntercept": -1024}
    dataset = dcmread(BytesIO(explicit := dicom(TWELVE_BITS, **tags)))
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.save_as(implicit := BytesIO())
    assert render(implicit.getvalue()).tolist() == render(explicit).tolist()
    assert render(explicit)[0].tolist() == pytest.approx([0.5, 0.828, 1, 1], abs=0.001)


def test_an_enhanced_file_takes_the_middle_frames_own_window_before_the_shared_one():
    def window(centre):
        return item(WindowCenter=centre, WindowWidth=100, VOILUTFunction="LINEAR_EXACT")

    rescale = item(RescaleSlope=2, RescaleIntercept=-100)
    content = dicom(
        np.array([[[0, 0]], [[50, 60]], [[0, 0]]], np.uint16),
        SharedFunctionalGroupsSequence=item(PixelValueTransformationSequence=rescale, FrameVOILUTSequence=window(999)),
        PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=window(centre))[0] for centre in (-999, 0, 999)],
    )
    assert render(content)[0].tolist() == pytest.approx([0.5, 0.7])


def test_padding_is_black_and_takes_no_part_in_the_range():
    def padded(values, kind, shown_as="MONOCHROME2", vr="US", **tags):
        dataset = dcmread(BytesIO(dicom(np.array([values], kind), shown_as)))
        for name, value in tags.items():
            dataset.add_new(name, vr if "Padding" in name else "DS", value)
        dataset.save_as(content := BytesIO())
        return render(content.getvalue())[0].tolist()

    assert padded([-2000, 0, 50, 100], np.int16, vr="SS", PixelPaddingValue=-2000) == [0, 0, 0.5, 1]
    assert padded([-2000, 0, 50, 100], np.int16, PixelPaddingValue=63536) == [0, 0, 0.5, 1]
    assert padded([0, 100, 200, 300], np.uint16, "MONOCHROME1", PixelPaddingValue=0) == [0, 1, 0.5, 0]
    assert padded([999, 900, 10, 20], np.uint16, PixelPaddingValue=999, PixelPaddingRangeLimit=900) == [0, 0, 0, 1]
    assert padded([999, 998], np.uint16, PixelPaddingValue=999, WindowCenter=10, WindowWidth=10) == [0, 1]
    assert padded([7, 7], np.uint16, PixelPaddingValue=7) == [0, 0]


@pytest.mark.parametrize("shown_as", ["MONOCHROME1", "MONOCHROME2"])
def test_an_inverse_presentation_is_inverted_once(shown_as):
    assert row(TWELVE_BITS, shown_as=shown_as, PresentationLUTShape="INVERSE") == pytest.approx(RAMP[::-1])


def test_eight_bits_and_colours_are_not_stretched():
    assert row([51, 102], np.uint8, RescaleSlope=1, RescaleIntercept=0) == pytest.approx([0.2, 0.4])
    assert row([[[13107, 26214, 39321]]], shown_as="RGB")[0] == pytest.approx([0.2, 0.4, 0.6])


def test_pydicoms_real_samples():
    mr = dcmread(SAMPLES / "MR_small.dcm")
    windowed = (pixels.apply_windowing(mr.pixel_array, mr) + 32768) / 65535
    for form in ("", "_implicit", "_bigendian", "_RLE", "_jpeg_ls_lossless"):
        assert np.allclose(render((SAMPLES / f"MR_small{form}.dcm").read_bytes()), windowed, atol=1e-5)
    palette = dcmread(SAMPLES / "examples_palette.dcm")
    colours = pixels.apply_color_lut(palette.pixel_array, palette) / 65535
    assert np.allclose(render((SAMPLES / "examples_palette.dcm").read_bytes()), colours)
    assert np.array_equal(*(render((SAMPLES / f"SC_rgb_{form}.dcm").read_bytes()) for form in ("jpeg_gdcm", "rle")))


def compressed(plain, syntax, frames, **tags):
    """The file `plain` with these compressed frames, each in two fragments."""
    dataset = dcmread(BytesIO(plain))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.update({"PixelData": encapsulate([bytes(frame) for frame in frames], 2), **tags})
    dataset.save_as(content := BytesIO())
    return content.getvalue()


def lossless(values, bits, predictor):
    """A transfer syntax and a frame: JPEG Lossless with one of its seven predictors, or else JPEG-LS."""
    if not predictor:
        return JPEGLSLossless, imagecodecs.jpegls_encode(values)
    frame = imagecodecs.jpeg8_encode(values, lossless=True, predictor=predictor, bitspersample=bits)
    return JPEGLosslessSV1 if predictor == 1 else JPEGLossless, frame


@pytest.mark.parametrize("predictor", range(8))
@pytest.mark.parametrize(("kind", "bits"), [("u1", 8), ("u2", 8), ("u2", 10), ("u2", 12), ("i2", 12), ("i2", 16)])
def test_lossless_compression_changes_no_pixel(predictor, kind, bits):
    words = np.random.default_rng(0).integers(2**bits, size=(3, 9, 14))
    values = np.where(words >= 2 ** (bits - 1), words - 2**bits, words) if kind == "i2" else words
    plain = dicom(values.astype(kind), BitsStored=bits, HighBit=bits - 1)
    encoded = [lossless(frame.astype("u1" if bits == 8 else "u2"), bits, predictor) for frame in words]
    assert np.array_equal(render(compressed(plain, encoded[0][0], [frame for _, frame in encoded])), render(plain))


@pytest.mark.parametrize("name", ["grey-process-14", "grey-sv1", "grey-ls", "colour-sv1", "colour-ls"])
def test_files_from_other_encoders_have_the_uncompressed_pixels(name):
    """GDCM compressed them, except for the colour JPEG-LS, whose three planes pyjpegls did."""
    found, plain = ((CASES / f"lossless-{each}.dcm").read_bytes() for each in (name, name.split("-")[0]))
    assert dcmread(BytesIO(found)).file_meta.TransferSyntaxUID.is_compressed
    assert np.array_equal(render(found), render(plain))


def test_near_lossless_compression_is_within_its_error():
    values = np.random.default_rng(0).integers(256, size=(9, 14), dtype=np.uint8)
    content = compressed(dicom(values), JPEGLSNearLossless, [imagecodecs.jpegls_encode(values, level=2)])
    assert np.abs(render(content) * 255 - values).max() == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize("predictor", [0, 1])
def test_a_damaged_compressed_image_is_unreadable(predictor):
    values = np.random.default_rng(0).integers(4096, size=(9, 14), dtype=np.uint16)
    syntax, frame = lossless(values, 12, predictor)
    huge = bytes(frame).replace(b"\x00\x09\x00\x0e", b"\xf0\x00\xf0\x00")
    for damaged, tags in [(frame[:200], {}), (huge, {}), (frame, {"Rows": 14, "Columns": 9})]:
        with pytest.raises(UnreadableError):
            decode(compressed(dicom(values), syntax, [damaged], **tags), 4)

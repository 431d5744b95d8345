"""What an engine gets for a picture's bytes. Engines read only the pixels, so these tests do the same."""

import base64
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from engine.pipeline.pictures import media, rendering
from engine.pipeline.pictures.media import Unreadable
from tests.support.pictures import drawing, opened, saved

UPRIGHT = np.asarray(drawing())
# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
BEST = {
    "WEBP": {"lossless": True},
    "JPEG": {"quality": 100, "subsampling": "4:4:4"},
    "AVIF": {"quality": 100, "subsampling": "4:4:4"},
}
GREYS = np.array([[0, 51, 102, 255]], dtype=np.uint8)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def rendered(data):
    return base64.b64decode(rendering.as_shown(data, media.picture_format(data)).base64)


def seen(data):
    image = opened(rendered(data))
    assert image.format in ("PNG", "JPEG") and image.mode in ("RGB", "L")
    assert not image.getexif() and "icc_profile" not in image.info
    return np.asarray(image.convert("RGB"), dtype=int)


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_orientation_is_upright(file_format):
    for orientation, stored in STORED.items():
        data = saved(Image.fromarray(stored), file_format, orientation, **BEST.get(file_format, {}))
        pixels = seen(data) if orientation > 1 else np.asarray(opened(rendered(data)), dtype=int)
        assert np.abs(pixels - UPRIGHT).max() <= (6 if file_format in ("JPEG", "AVIF") else 0), orientation


@pytest.mark.parametrize("file_format", ["WEBP", "GIF", "BMP", "TIFF", "PPM"])
def test_other_formats_give_the_same_png(file_format):
    data = saved(drawing(), file_format, **BEST.get(file_format, {}))
    assert (seen(data) == UPRIGHT).all()
    assert rendered(data) == rendered(saved(drawing(), "BMP"))


def test_a_picture_that_needs_nothing_keeps_its_bytes():
    image = drawing()
    for data in (
        *(saved(image.convert(mode)) for mode in ("RGB", "RGBA", "L", "P", "1")),
        saved(image, "JPEG", 1, progressive=True, icc_profile=SRGB),
        saved(image, "JPEG", exif=b"Exif\0\0broken", icc_profile=b"broken"),
        saved(image, "MPO", save_all=True, append_images=[drawing(1)]),
    ):
        assert rendered(data) == data


def ink(colour, mode):
    """A transparent, an opaque and a half transparent pixel, all of one grey."""
    pixels = np.array([[[colour] * 3 + [alpha] for alpha in (0, 255, 128)]], dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


@pytest.mark.parametrize(
    ("file_format", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("TIFF", "RGBA")]
)
def test_black_ink_is_put_on_white_and_white_ink_on_black(file_format, mode):
    assert seen(saved(ink(0, mode), file_format))[0, :, 0].tolist() == [255, 0, 127]
    assert seen(saved(ink(255, mode), file_format))[0, :, 0].tolist() == [0, 255, 128]


def test_a_colour_that_stands_for_transparency_is_white():
    grey = Image.fromarray(GREYS)
    for data in (
        saved(grey, transparency=0),
        saved(grey.convert("RGB"), transparency=(0, 0, 0)),
        saved(grey.convert("P"), "GIF", transparency=0),
        saved(Image.fromarray(GREYS.astype(np.uint16) * 257), transparency=0),
    ):
        assert seen(data)[0, :, 0].tolist() == [255, 51, 102, 255]


@pytest.mark.parametrize(
    ("file_format", "values"),
    [
        ("PNG", GREYS.astype(np.uint16) * 257),
        ("TIFF", (GREYS.astype(np.uint16) * 257).astype(">u2")),
        ("TIFF", GREYS.astype(np.int32) * 257),
        ("TIFF", GREYS.astype(np.float32) / 255),
        ("TIFF", GREYS.astype(np.float32) * 8 - 1000),
        ("TIFF", np.array([[np.nan, 51, 102, 255]], dtype=np.float32)),
    ],
)
def test_deep_greys_are_scaled_and_not_clipped(file_format, values):
    assert (seen(saved(Image.fromarray(values), file_format))[..., 0] == GREYS).all()


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_cmyk_becomes_rgb(file_format):
    data = saved(drawing().convert("CMYK"), file_format, **BEST.get(file_format, {}))
    assert np.abs(seen(data) - UPRIGHT).max() <= 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_colour_profile_is_applied(mode):
    red_for_blue = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    image = drawing().quantize() if mode == "P" else drawing().convert(mode)
    assert np.abs(seen(saved(image, icc_profile=red_for_blue)) - UPRIGHT[..., ::-1]).max() <= 1


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP"])
def test_an_animation_gives_its_first_frame(file_format):
    data = saved(drawing(), file_format, save_all=True, append_images=[drawing(1)], lossless=True)
    assert (seen(data) == UPRIGHT).all()
    assert not opened(rendered(data)).is_animated


def test_a_large_photograph_stays_a_jpeg():
    image = opened(rendered(saved(drawing(size=(2400, 1800)), "JPEG", 6)))
    assert (image.format, image.size, dict(image.getexif())) == ("JPEG", (1800, 2400), {})


@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_file_that_is_cut_short_is_refused(file_format):
    data = saved(
        Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8)), file_format
    )
    with pytest.raises(Unreadable, match=f"incomplete {file_format} file"):
        rendered(data[: len(data) * 3 // 4])


def test_a_tiff_of_several_pages_is_refused():
    with pytest.raises(Unreadable, match="several pages"):
        rendered(saved(drawing(), "TIFF", save_all=True, append_images=[drawing(1)]))


@pytest.mark.parametrize("side", [8193, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = saved(drawing())
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(Unreadable, match="more than 67,108,864 pixels"):
        rendered(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])

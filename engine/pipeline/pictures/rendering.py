"""A picture's bytes as a viewer shows them: upright, opaque and in sRGB, in a format that every engine reads.

This imports Pillow and numpy, and it blocks. The same bytes always give the same result.
"""

import io

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from engine.pipeline.pictures.media import Media, Unreadable

MAX_PIXELS = 8192 * 8192

# A photograph as a PNG is several times as large as it was, and slow to write.
_LARGE_PHOTO_PIXELS = 4_000_000
_LARGEST_PNG_BYTES = 12_000_000
_LONGEST_JPEG_SIDE = 65_500
_NEARLY_WHITE = 240
_DEEP_GREYS = ("I", "I;16", "I;16B", "I;16L", "F")
_TOO_MANY_PIXELS = f"has more than {MAX_PIXELS:,} pixels. Scale it down"
# By EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def as_shown(data: bytes, file_format: str) -> Media:
    """Raises Unreadable. A PNG or JPEG that needs no change keeps its bytes."""
    try:
        with Image.open(io.BytesIO(data), formats=[file_format]) as stored:
            _check_size(stored)
            stored.load()
            shown = _rendered(stored)
            if shown is stored and _engines_read(stored, data):
                return Media.of(f"image/{file_format.lower()}", data)
            return _encoded(shown, is_photo=file_format in ("JPEG", "AVIF"))
    except (Unreadable, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Unreadable(_TOO_MANY_PIXELS) from None
    except Exception:  # Pillow's decoders raise errors of many types for a damaged file
        raise Unreadable(f"is a damaged or incomplete {file_format} file") from None


def _check_size(stored: Image.Image) -> None:
    if stored.width * stored.height > MAX_PIXELS:
        raise Unreadable(_TOO_MANY_PIXELS)
    if stored.format == "TIFF" and _has_second_page(stored):
        raise Unreadable("is a TIFF of several pages. Send each page as a picture")


def _has_second_page(tiff: Image.Image) -> bool:
    """A thumbnail of the first page does not count."""
    if not getattr(tiff, "is_animated", False):
        return False
    tiff.seek(1)
    is_preview = tiff.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
    tiff.seek(0)
    return not is_preview


def _rendered(stored: Image.Image) -> Image.Image:
    """`stored` itself, if it needs no change. Of an animation this is the first frame."""
    image = _in_eight_bits(stored) if stored.mode in _DEEP_GREYS else stored
    alpha = _alpha(image)
    profile = stored.info.get("icc_profile")
    if profile:
        image = _in_srgb(image, profile)
    if alpha:
        image = _on_a_background(image, alpha)
    transpose = _transpose_for(stored)
    return image if transpose is None else image.transpose(transpose)


def _transpose_for(stored: Image.Image) -> Image.Transpose | None:
    try:
        return _TRANSPOSES.get(stored.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # a viewer shows a picture whose EXIF is damaged
        return None


def _in_eight_bits(stored: Image.Image) -> Image.Image:
    """Pillow's own conversion would make every value above 255 white."""
    values = np.array(stored, dtype=np.float32)
    alpha = None
    if "transparency" in stored.info:
        alpha = Image.fromarray(values != stored.info["transparency"])
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    black, white = _grey_range(stored, float(values.min()), float(values.max()))
    values -= black
    values *= 255 / (white - black)
    grey = Image.fromarray(np.rint(values, out=values).astype(np.uint8))
    if stored.format == "TIFF" and stored.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0:
        grey = ImageOps.invert(grey)  # in this file 0 is white
    if alpha:
        grey.putalpha(alpha)
    return grey


def _grey_range(stored: Image.Image, lowest: float, highest: float) -> tuple[float, float]:
    """The values of black and white. For floats and 32 bits no format says, so they follow from the data."""
    if stored.mode.startswith("I;16"):
        bits = stored.getexif().get(ExifTags.Base.BitsPerSample) if stored.format == "TIFF" else None
        return 0, 4095 if bits == 12 else 65535
    for white in (1, 255, 65535):
        if lowest >= 0 and highest <= white:
            return 0, white
    return lowest, max(highest, lowest + 1)


def _alpha(image: Image.Image) -> Image.Image | None:
    """None if every pixel is opaque."""
    if not image.has_transparency_data:
        return None
    if image.mode not in ("RGBA", "LA"):
        image = image.convert("RGBA")
    alpha = image.getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """The image itself if its profile is as good as sRGB, or is one that a viewer would ignore."""
    mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode, "RGB")
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return image
    if mode != "CMYK" and not _changes_colours(transform):
        return image
    return transform.apply(_in_mode(image, mode))


def _changes_colours(transform: ImageCms.ImageCmsTransform) -> bool:
    levels = (0, 64, 128, 192, 255)
    colours = bytes(value for r in levels for g in levels for b in levels for value in (r, g, b))
    before = Image.frombytes("RGB", (len(colours) // 3, 1), colours).convert(transform.input_mode)
    after = transform.apply(before)
    difference = np.asarray(after, int) - np.asarray(before.convert("RGB"), int)
    return bool(np.abs(difference).max() > 3)


def _on_a_background(image: Image.Image, alpha: Image.Image) -> Image.Image:
    """On white, like a page. A white drawing would vanish there, so it is put on black."""
    colours = _in_mode(image, "RGB")
    shown = Image.new("RGB", image.size, "white")
    shown.paste(colours, mask=alpha)
    darkest = np.asarray(shown.getextrema()).min()
    is_visible = np.asarray(alpha.getextrema()).max() > 127
    if darkest >= _NEARLY_WHITE and is_visible:
        shown.paste("black", (0, 0, *image.size))
        shown.paste(colours, mask=alpha)
    return shown


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == "P":
        image = image.convert("RGBA")  # a palette with transparency does not convert directly
    return image if image.mode == mode else image.convert(mode)


def _engines_read(stored: Image.Image, data: bytes) -> bool:
    if stored.format == "PNG":
        return b"IEND" in data[-12:] and not getattr(stored, "is_animated", False)
    # Cameras' JPEGs often hold a second picture, such as a depth map. Pillow calls those MPO.
    return stored.format in ("JPEG", "MPO") and stored.mode in ("RGB", "L")


def _encoded(image: Image.Image, is_photo: bool) -> Media:
    """Without loss, unless that would be large."""
    image = _in_mode(image, "L" if image.mode in ("1", "L") else "RGB")
    image.info = {}  # an engine must not apply the orientation or the profile again
    must_be_png = max(image.size) > _LONGEST_JPEG_SIDE
    is_large_photo = is_photo and image.width * image.height > _LARGE_PHOTO_PIXELS
    if must_be_png or not is_large_photo:
        png = io.BytesIO()
        image.save(png, "PNG", compress_level=2)
        if must_be_png or png.tell() <= _LARGEST_PNG_BYTES:
            return Media.of("image/png", png.getvalue())
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=95, subsampling="4:4:4")
    return Media.of("image/jpeg", jpeg.getvalue())

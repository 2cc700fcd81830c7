"""However a picture was saved, the model gets the pixels that a viewer shows."""

import base64
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from moeray.cluster.api.images.decoding import decoded, size_of
from moeray.workers.errors import UserError
from tests.cluster.api.images.files import chunk, noise, png, saved, url

CLEAN = noise()
PIXELS = np.asarray(CLEAN)
GREY = CLEAN.convert("L")
PALETTE = CLEAN.quantize(16)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
SMOOTH = noise(2, 2).resize((64, 48), Image.Resampling.BILINEAR)
FRAMES = {"save_all": True, "append_images": [noise(seed=1)]}
ANIMATED = chunk(b"acTL", struct.pack(">2I", 2, 0))


def distance(data, picture):
    found = decoded(url(data))
    assert found.mode == "RGB" and found.size == picture.size == size_of(url(data))
    return np.abs(np.asarray(found, int) - np.asarray(picture.convert("RGB"))).max()


def wide(pixels):
    return (np.asarray(pixels, int) * 257).astype(">u2")


def exif(orientation):
    (tags := Image.Exif())[0x112] = orientation
    return tags.tobytes()


SAME = {
    "png": (saved(CLEAN), CLEAN),
    "opaque alpha": (saved(CLEAN.convert("RGBA")), CLEAN),
    "palette": (saved(PALETTE), PALETTE),
    "grey": (saved(GREY), GREY),
    "grey and alpha": (saved(GREY.convert("LA")), GREY),
    "one bit": (saved(GREY.convert("1")), GREY.convert("1")),
    "16-bit grey": (png(16, 8, wide(GREY), 16, 0), GREY),
    "16-bit grey and alpha": (png(16, 8, wide(GREY.convert("LA")), 16, 4), GREY),
    "16-bit colour": (png(16, 8, wide(CLEAN), 16), CLEAN),
    "webp": (saved(CLEAN, "WEBP", lossless=True), CLEAN),
    "gif": (saved(PALETTE, "GIF"), PALETTE),
    "animated png": (saved(CLEAN, **FRAMES), CLEAN),
    "animated webp": (saved(CLEAN, "WEBP", lossless=True, **FRAMES), CLEAN),
    "animated gif": (saved(PALETTE, "GIF", **FRAMES), PALETTE),
    "sRGB profile": (saved(CLEAN, icc_profile=SRGB), CLEAN),
    "broken profile": (saved(CLEAN, icc_profile=b"none"), CLEAN),
    "colour profile on grey": (saved(GREY, icc_profile=SRGB), GREY),
    "broken exif": (saved(CLEAN, exif=b"Exif\0\0none"), CLEAN),
    "unknown orientation": (saved(CLEAN, exif=exif(9)), CLEAN),
    "much metadata": (
        png(16, 8, PIXELS, before=chunk(b"zTXt", b"a\0\0" + zlib.compress(b"a" * (3 << 20)))),
        CLEAN,
    ),
    "bytes after its end": (saved(CLEAN) + b"more than a chunk's head", CLEAN),
}


@pytest.mark.parametrize("name", SAME)
def test_a_lossless_file_gives_the_same_pixels(name):
    assert distance(*SAME[name]) == 0


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *((mode, "JPEG", {}) for mode in ("RGB", "L", "CMYK")),
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", FRAMES),  # as phones write a JPEG with a depth map
    ],
)
def test_a_jpeg_differs_only_by_its_rounding(mode, kind, options):
    picture = SMOOTH.convert(mode)
    assert distance(saved(picture, kind, quality=100, subsampling=0, **options), picture) <= 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "JPEG"])
def test_it_is_turned_upright(kind, orientation, tmp_path):
    (path := tmp_path / "a").write_bytes(saved(CLEAN, kind, exif=exif(orientation)))
    with Image.open(path) as picture:
        assert distance(path.read_bytes(), ImageOps.exif_transpose(picture)) == 0


def test_also_if_the_orientation_follows_the_pixels():
    data = png(16, 8, PIXELS, after=chunk(b"eXIf", exif(6).removeprefix(b"Exif\0\0")))
    assert distance(data, Image.fromarray(np.rot90(PIXELS, -1))) == 0


def test_white_shows_through():
    black = Image.new("RGBA", (3, 1))
    black.putdata([(0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)])
    shown = Image.fromarray(np.array([[255, 127, 0]], "u1"))
    for data in saved(black), saved(black.convert("LA")), saved(black, "WEBP", lossless=True):
        assert distance(data, shown) == 0
    (keyed := Image.new("P", (2, 1))).putpalette([9, 9, 9, 0, 0, 0])
    keyed.putpixel((1, 0), 1)
    for data in (
        *(saved(keyed, kind, transparency=0) for kind in ("PNG", "GIF")),
        saved(keyed.convert("RGB"), transparency=(9, 9, 9)),
        png(2, 1, wide([[9, 0]]), 16, 0, before=chunk(b"tRNS", b"\x09\x09")),
    ):
        assert distance(data, Image.fromarray(np.array([[255, 0]], "u1"))) == 0


def test_a_colour_profile_is_applied():
    """In this one, red and blue have changed places."""
    profile = SRGB.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    swapped = Image.fromarray(PIXELS[..., ::-1])
    assert distance(saved(swapped, icc_profile=profile), CLEAN) <= 1


def test_a_profile_is_known_by_its_curves_and_not_by_its_name():
    def with_gamma(gamma):
        curve = struct.pack(">4si2hi", b"para", 0, 3, 0, 0x26666)  # sRGB's, whose exponent is 2.4
        assert curve in SRGB
        return SRGB.replace(curve, struct.pack(">4si2hi", b"para", 0, 0, 0, gamma << 16))

    linear, shown = (Image.new("RGB", (1, 1), (level,) * 3) for level in (55, 128))
    assert distance(saved(linear, icc_profile=with_gamma(1)), shown) <= 1
    # Makers round sRGB's constants in their own ways.
    red = SRGB.index(struct.pack(">4si", b"XYZ ", 0) + b"\0\0\x6f")
    another = SRGB[: red + 11] + bytes([SRGB[red + 11] - 9]) + SRGB[red + 12 :]
    many = noise(64, 64)
    assert distance(saved(many, icc_profile=another.replace(b"\0s\0R", b"\0x\0R")), many) == 0


def test_no_damage_to_metadata_is_an_error():
    rng, tags = random.Random(0), exif(1)
    for _ in range(150):
        profile, changed = bytearray(SRGB), bytearray(tags)
        for data in profile, profile, changed:
            data[rng.randrange(len(data))] = rng.randrange(256)
        found = decoded(url(saved(CLEAN, icc_profile=bytes(profile), exif=bytes(changed))))
        assert found.mode == "RGB"


def test_base64_as_it_is_written():
    data = saved(CLEAN) + b"?" * (1 + -len(saved(CLEAN)) % 3)
    for text in (
        base64.encodebytes(data).replace(b"\n", b"\r\n"),
        base64.urlsafe_b64encode(data).rstrip(b"="),
    ):
        assert decoded(f"DATA:image/jpeg;name=a;base64,{text.decode()}") == CLEAN


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "ICO", "PPM", "EPS", "JPEG2000", "PDF"])
def test_no_other_format_is_read(kind):
    with pytest.raises(UserError, match="not a PNG, JPEG, WebP or GIF"):
        size_of(url(saved(noise(16, 16), kind)))


@pytest.mark.parametrize(
    "data",
    [
        png(8193, 8192),
        png(1, 65_536),
        png(2**31 - 1, 2**31 - 1, before=ANIMATED),
        b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;",  # a frame beyond the screen
        b"RIFF\x16\0\0\0WEBPVP8X\x0a\0\0\0\2\0\0\0\xff\xff\0\xff\x7f\0",
        saved(CLEAN, "JPEG").replace(b"\x08\0\x08\0\x10", b"\x08\xf0\0\xf0\0"),
    ],
    ids=["png", "strip", "animated png", "gif", "webp", "jpeg"],
)
def test_too_many_pixels_are_refused_from_the_header(data):
    with pytest.raises(UserError, match="limit of 67,108,864 pixels"):
        size_of(url(data))


def test_a_file_that_would_take_minutes_is_refused_from_the_header():
    jpeg = saved(CLEAN, "JPEG", progressive=True)
    scan = jpeg[jpeg.rindex(b"\xff\xda") : -2]
    for data in jpeg.replace(scan, scan * 2000), png(16, 8, PIXELS, after=chunk(b"IDAT") * 200_000):
        with pytest.raises(UserError, match="damaged"):
            size_of(url(data))


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damage_is_refused_or_harmless(kind):
    data, rng = saved(picture := noise(40, 24), kind), random.Random(0)
    for end in range(16, len(data) - 30, 37):
        with pytest.raises(UserError, match="damaged or cut short"):
            decoded(url(data[:end]))
    for _ in range(200):
        (changed := bytearray(data))[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        try:
            found = decoded(url(changed))
        except UserError:
            continue
        assert found.size == size_of(url(changed)) and found.mode == "RGB"
        assert kind != "PNG" or found == picture  # only it has checksums

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from iron_serve.errors import RequestError
from iron_serve.media import attachment, images
from iron_serve.media.attachment import BUDGETS, Attachment
from tests.media.samples import PART, refusal
from tests.support.tiny_towers import image_file, picture

SIZE = (336, 480)  # just 70 cells, so nothing is resampled
PICTURE = np.asarray(Image.fromarray(picture(21, 30)).resize(SIZE[::-1], Image.Resampling.BICUBIC))
GREY = PICTURE[..., 0]


def read(data, detail="low"):
    return images.read_image(Attachment("image", data, PART, detail))


def difference(data, want):
    return np.abs(read(data).astype(int) - want).mean()


def png(width, height, depth, colour, rows):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("kind", "mode", "options", "bound"),
    [
        ("PNG", "RGB", {}, 0),
        ("PNG", "RGBA", {}, 0),
        ("PNG", "P", {}, 20),
        ("JPEG", "RGB", {"quality": 95}, 3),
        ("JPEG", "RGB", {"quality": 95, "progressive": True}, 3),
        ("JPEG", "CMYK", {"quality": 95}, 3),
        ("MPO", "RGB", {"quality": 95, "save_all": True, "append_images": [Image.new("RGB", (9, 9))]}, 3),
        ("WEBP", "RGB", {"lossless": True}, 0),
        ("WEBP", "RGB", {"quality": 95}, 4),
        ("GIF", "RGB", {"save_all": True, "append_images": [Image.new("RGB", SIZE[::-1])]}, 15),
        ("AVIF", "RGB", {"quality": 95, "speed": 10}, 4),
        ("BMP", "RGB", {}, 0),
        ("TIFF", "RGB", {"compression": "tiff_lzw"}, 0),
    ],
)
def test_each_format_gives_the_picture(kind, mode, options, bound):
    assert difference(image_file(Image.fromarray(PICTURE).convert(mode), kind, **options), PICTURE) <= bound


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, PICTURE[:, ::-1]), (3, np.rot90(PICTURE, 2)), (6, np.rot90(PICTURE)), (8, np.rot90(PICTURE, -1))],
)
def test_a_photo_is_turned_upright(kind, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {} if kind == "TIFF" else {"quality": 95}
    assert difference(image_file(stored, kind, exif=exif, **options), PICTURE) < 4


@pytest.mark.parametrize(("colour", "pixels"), [(0, GREY[..., None]), (2, PICTURE)])
def test_16_bits_are_scaled_not_clipped(colour, pixels):
    rows = (pixels.astype(np.uint16) * 257).astype(">u2")
    assert difference(png(*SIZE[::-1], 16, colour, rows), pixels) == 0


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("PNG", "P"), ("GIF", "P"), ("WEBP", "RGBA")]
)
def test_black_text_on_a_clear_background_stays_legible(kind, mode):
    ink = GREY > 128
    image = Image.fromarray(np.dstack([np.zeros((*SIZE, 3)), ink * 255]).astype(np.uint8)).convert(mode)
    if mode == "P":
        image = Image.fromarray(ink.astype(np.uint8))
        image.putpalette([0, 0, 1, 0, 0, 0])
        image.info["transparency"] = 0
    assert difference(image_file(image, kind), np.where(ink, 0, 255)[..., None]) < 1


@pytest.mark.parametrize(
    ("detail", "count"), [("low", 63), ("medium", 130), ("auto", 266), ("high", 540), ("original", 1064)]
)
def test_detail_chooses_the_budget(detail, count):
    assert images.token_count(read(image_file(picture(30, 40)), detail)) == count


@given(st.integers(1, images.MOST_SIDE), st.integers(1, images.MOST_SIDE), st.sampled_from(list(BUDGETS.values())))
def test_any_size_fits_its_budget(height, width, budget):
    rows, columns = (side / images.CELL for side in images.fitted_size(height, width, budget))
    assert rows.is_integer() and columns.is_integer() and budget / 4 < rows * columns <= budget


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "supported type: JPEG, PNG"),
        (image_file(PICTURE, "EPS"), "supported type"),
        (image_file(PICTURE)[:5000], "cannot be decoded: .*truncated"),
        (image_file(PICTURE, "JPEG")[:5000], "cannot be decoded: .*truncated"),
        (image_file(GREY.astype(np.float32), "TIFF"), "32-bit"),
        # These have no pixels, so the refusal cannot have come from decoding them.
        (png(9000, 9000, 8, 2, []), "80,000,000 pixels"),
        (png(60_000, 60_000, 8, 2, []), "80,000,000 pixels"),
        (png(1, 70_000, 8, 2, []), "65,535 along a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused(data, cause):
    with refusal(cause):
        read(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", images.FORMATS)
def test_a_damaged_image_is_read_or_refused(kind):
    exif, random = Image.Exif(), np.random.default_rng(0)
    exif[ExifTags.Base.Orientation] = 6
    whole, refused = np.frombuffer(image_file(picture(12, 12), kind, exif=exif), np.uint8), 0
    for _ in range(60):
        data = whole.copy()
        data[random.integers(len(data), size=3)] = random.integers(256, size=3)
        try:
            assert read(data[: random.integers(1, 4 * len(data))].tobytes()).shape[2] == 3
        except RequestError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    "spell",
    [
        lambda data: base64.b64encode(data).decode(),
        lambda data: base64.encodebytes(data).decode(),
        lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
        lambda data: f"data:image/jpeg;base64,{base64.b64encode(data).decode()}\n",
        lambda data: f"DATA:;charset=utf-8;BASE64, {base64.b64encode(data).decode().replace('+', '%2B')}",
        lambda data: f"data:audio/webm;codecs=opus,vorbis;base64,{base64.b64encode(data).decode()}",
    ],
)
def test_base64_is_read_as_clients_spell_it(spell):
    data = bytes(range(256))
    assert Attachment.from_text("image", spell(data), PART).data == data


@pytest.mark.parametrize(
    "text", ["http://127.0.0.1/cat.png", "file:///cat.png", "cat.png", "C:\\cat", "data:image/png,abcd", "é", "abcde"]
)
def test_a_url_or_path_is_refused(text):
    with refusal("opens no URL or path"):
        Attachment.from_text("image", text, PART)


def test_size_and_detail_are_checked():
    with refusal("larger than 32 MiB"):
        Attachment("image", bytes(attachment.MOST_BYTES + 1), PART)
    with refusal("unknown detail. Choose from auto, low"):
        Attachment("image", b"x", PART, "best")

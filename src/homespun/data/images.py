"""Opening image files. A file that is missing, huge or damaged raises ValueError, which makes its row a bad row."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import ExifTags, Image, ImageOps

MAX_PIXELS = 150_000_000  # decoded to RGB, that is 450 MB
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # left to itself, Pillow would run Ghostscript on EPS
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the values of EXIF's orientation tag that swap width and height


def measure(path: str) -> tuple[int, int]:
    """The height and width of an image once it is upright. Also checks that the whole file can be decoded."""
    with _open_image(path) as image:
        width, height = image.size
        if image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS:
            width, height = height, width
        image.draft("L", (1, 1))  # the quickest decoding that still finds a file cut short
        image.load()
    return height, width


def load(path: str) -> Image.Image:
    with _open_image(path) as image:
        return upright_rgb(image)


def upright_rgb(image: Image.Image) -> Image.Image:
    """A copy that is upright, in RGB, and on white where it is transparent."""
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I;16"):
        # A plain conversion would clip 16-bit values to white. 257 is 65535 / 255.
        upright = upright.point(lambda value: value / 257)
    if upright.has_transparency_data:
        white = Image.new("RGBA", upright.size, "white")
        upright = Image.alpha_composite(white, upright.convert("RGBA"))
    return upright.convert("RGB")


@contextmanager
def _open_image(path: str) -> Iterator[Image.Image]:
    """Pillow decodes lazily, so this also translates the errors that arise inside the `with` block."""
    if not Path(path).is_file():
        raise ValueError(f"the image {path} does not exist")
    try:
        # Pillow warns at a lower size than MAX_PIXELS, and raises at a higher one.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=FORMATS)
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ValueError(f"the image {path} has more than the limit of {MAX_PIXELS:,} pixels") from None
    except (OSError, SyntaxError) as error:  # Pillow's parsers raise SyntaxError for a broken file
        raise ValueError(f"the image {path} cannot be read ({error})") from None

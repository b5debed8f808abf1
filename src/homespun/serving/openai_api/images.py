"""A request's images, which come inside it as `data:` URLs. No URL is fetched, and no path that it names is opened."""

import base64
import io
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from PIL import Image, UnidentifiedImageError

from homespun.data.images import FORMATS, upright_rgb
from homespun.serving.openai_api.errors import ApiError, invalid, unsupported
from homespun.serving.openai_api.validation import Parameters, only

MAX_IMAGES = 64
MAX_PIXELS = 64_000_000  # of each image, which is room for a phone's largest photos
LOW_DETAIL_SIZE = (512, 512)  # as OpenAI defines it

DATA_URL_START = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)

# A small file can hold MAX_PIXELS, so only one image is decoded at a time, however many requests there are.
_decoding = threading.Lock()


class ImageUrl(Parameters):
    url: str
    detail: Annotated[str, only("auto", "high", "low", because="use `auto`, `high` or `low`.")] = "auto"


def decode_images(urls: Sequence[tuple[str, ImageUrl]]) -> list[bytes]:
    """The content of each image's file, from its URL and the name of its parameter."""
    if len(urls) > MAX_IMAGES:
        raise invalid("messages", f"a request may have {MAX_IMAGES} images, and this one has {len(urls):,}.")
    return [_decode(image_url, param) for param, image_url in urls]


@contextmanager
def image_files(images: Sequence[bytes]) -> Iterator[tuple[str, ...]]:
    """Vision towers read their images from files. These last as long as the `with` block."""
    if not images:
        yield ()
        return
    with tempfile.TemporaryDirectory(prefix="homespun-images-", ignore_cleanup_errors=True) as folder:
        paths = [Path(folder, str(index)).absolute() for index in range(len(images))]
        for path, content in zip(paths, images, strict=True):
            path.write_bytes(content)
        yield tuple(map(str, paths))


def _decode(image_url: ImageUrl, param: str) -> bytes:
    start = DATA_URL_START.match(image_url.url)
    if start is None:
        raise unsupported(f"{param}.url", "the server fetches nothing. Send the image as data:image/png;base64,...")
    try:
        content = base64.b64decode("".join(image_url.url[start.end() :].split()), validate=True)
        with _decoding, _open(content) as image:
            image.load()  # a file that is cut short is found now, and not in the middle of a batch
            return _in_low_detail(image) if image_url.detail == "low" else content
    except Image.DecompressionBombError:
        reason = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        reason = f"its format is none of {', '.join(FORMATS)}"
    except (OSError, SyntaxError, ValueError) as error:  # Pillow's parsers raise SyntaxError for a broken file
        reason = str(error)
    raise ApiError(400, f"The image in `{param}` cannot be read: {reason}.", param=param, code="invalid_image")


def _open(content: bytes) -> Image.Image:
    """This reads only the header."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(io.BytesIO(content), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _in_low_detail(image: Image.Image) -> bytes:
    small = upright_rgb(image)
    small.thumbnail(LOW_DETAIL_SIZE)
    small.info = {}  # such as a transparent color, which has been applied already
    file = io.BytesIO()
    small.save(file, "PNG", compress_level=1)
    return file.getvalue()

"""Pictures as a viewer shows them, and then as a model takes them."""

import io
import math
import os
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.raw.encoding import Sample
from hotlap.model.raw.processors import build_processor, process
from hotlap.model.signature import Feed, Signature

MOST_ASPECT = 200
"""A thin strip becomes huge when its short side is brought up to the model's."""
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM", "JPEG2000")  # EPS would start Ghostscript
_WHITE_IN_16_BITS = 65535


class PictureEncoder:
    def __init__(self, settings: dict[str, Any]) -> None:
        import_extra("PIL.Image", "hub")
        self._mode = "L" if settings.get("grey") else "RGB"
        self._run: Any
        if "crop" in settings:
            self._run = lambda pictures: {"pixel_values": [_cropped(each, **settings["crop"]) for each in pictures]}
        else:
            self._run = partial(build_processor(settings), return_tensors="np")

    def __call__(self, samples: Sequence[Sample], signature: Signature) -> Feed:
        decode = partial(read_picture, mode=self._mode)
        return process(samples, decode, self._run, "pixel_mask" in signature.input_names)


def read_picture(where: str, value: Any, mode: str = "RGB") -> Any:
    """Upright, in 8 bits, and on white where it is transparent."""
    from PIL import Image, UnidentifiedImageError

    if not isinstance(value, str | os.PathLike | bytes | bytearray | Image.Image):
        raise InputError(
            f"{where} is a {type(value).__name__}, and the model takes a picture's path, its bytes or a PIL image."
        )
    try:
        if isinstance(value, Image.Image):
            return _as_shown(where, value).convert(mode)
        Image.init()
        value = io.BytesIO(value) if isinstance(value, bytes | bytearray) else value
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(value, formats=[name for name in _FORMATS if name in Image.OPEN])
        with opened:
            return _as_shown(where, opened).convert(mode)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{where} is damaged, or is not a picture in one of {', '.join(_FORMATS)}.") from error
    except Exception as error:  # each decoder has its own kinds
        raise InputError(
            f"{where} cannot be read as a picture: {getattr(error, 'strerror', '') or brief(error)}"
        ) from error


def _as_shown(where: str, picture: Any) -> Any:
    from PIL import Image, ImageOps

    width, height = picture.size
    if max(width, height) > MOST_ASPECT * min(width, height):
        raise InputError(f"{where} is {width}×{height}, and one side may be at most {MOST_ASPECT} times the other.")
    # Pillow also widens the 16 bits of these two formats to its mode I.
    has_32_bits = picture.mode == "F" or (picture.mode == "I" and picture.format not in ("PNG", "PPM"))
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values = np.asarray(picture)
        if has_32_bits or values.min() < 0 or values.max() > _WHITE_IN_16_BITS:
            raise InputError(f"{where} has 32-bit pixels, which have no set brightness. Save it in 8 or 16 bits.")
        return Image.fromarray(np.round(values * (255 / _WHITE_IN_16_BITS)).astype(np.uint8))
    if picture.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture


def _cropped(
    picture: Any, size: list[int], share: float, squash: bool, resample: int, mean: list[float], std: list[float]
) -> np.ndarray:
    """timm's transform for evaluation, which itself needs torch. The two are compared when a model is exported."""
    height, width = size
    scaled = math.floor(width / share), math.floor(height / share)
    if not squash and width == height:
        short = min(picture.size)
        scaled = int(scaled[0] * picture.width / short), int(scaled[0] * picture.height / short)
    elif not squash:
        ratio = min(picture.width / scaled[0], picture.height / scaled[1])
        scaled = round(picture.width / ratio), round(picture.height / ratio)
    left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
    cut = picture.resize(scaled, resample).crop((left, top, left + width, top + height))
    values = np.atleast_3d(np.asarray(cut, np.float32)) / 255
    return ((values - np.array(mean, np.float32)) / np.array(std, np.float32)).transpose(2, 0, 1)

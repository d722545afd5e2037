"""What the self-contained pages of ``explain`` and ``report`` are both made with."""

import base64
import io

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

_THUMBNAIL = (440, 440)


def embedded(picture: Image.Image, size: tuple[int, int] = _THUMBNAIL) -> str:
    """Return a small copy of a picture as a data URL."""
    small = picture.copy()
    small.thumbnail(size)
    stream = io.BytesIO()
    small.save(stream, "jpeg", quality=85, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


def html_templates() -> Environment:
    """Return the templates of this package, which escape all that they are given."""
    return Environment(
        loader=PackageLoader("lightning_xai.results", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )

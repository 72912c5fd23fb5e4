"""HEIC images, whose decoder is an optional extra."""

import re
from importlib.util import find_spec

from tunerd_trainer.problems import refusal

HEIC_SUFFIXES, HEIC_SIGNATURE = (".heic", ".heif"), re.compile(rb"....ftyp(mif1.{4,20})?hei[cx]", re.DOTALL)


def reads_heic() -> bool:
    return find_spec("pillow_heif") is not None


def require_decoder(name: str, data: bytes | None = None) -> None:
    """Detects HEIC by `data`, or else by `name`. Refuses, since skipping would drop most of a phone's photos."""
    is_heic = name.lower().endswith(HEIC_SUFFIXES) if data is None else HEIC_SIGNATURE.match(data)
    if is_heic and not reads_heic():
        fix = "Install tunerd[server,heic] and restart the daemon, or convert the images to JPEG."
        raise refusal("EXTRA_MISSING", f"{name} is a HEIC image, and pillow-heif is not installed.", fix)

"""Reads the caption that a photo editor, or the prompt that an image generator, stored inside an image file."""

import html
import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, IptcImagePlugin
from PIL.ImageFile import ImageFile

from tunerd_trainer.core.text import decode_text
from tunerd_trainer.data.images import FORMATS

IPTC_CAPTION = (2, 120)
# What cameras write as the description of every photo. Editors copy it to XMP and IPTC.
CAMERA_DEFAULT = re.compile(r"[A-Z ]*(DIGITAL CAMERA|DSC|CSC)|default|DCIM[\\/].*|\W*")
# In AUTOMATIC1111's `parameters`, these lines follow the prompt, and a tag such as <lora:x:1> is never encoded.
AFTER_PROMPT = re.compile(r"^(Negative prompt:|Steps: \d)", re.MULTILINE)
NETWORK_TAG = re.compile(r"<\w+:[^<>]*>")
COMFY_TEXT_INPUTS = ("text", "t5xxl", "text_g", "prompt")
# Pillow and the lookups in another program's JSON raise these for metadata that is malformed.
MALFORMED = (SyntaxError, OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


def embedded_caption(data: bytes, code_page: str) -> str:
    """`data` is an image that decodes. A description wins over a prompt. Raises ValueError if there is neither."""
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    for source in (_xmp, _iptc, _exif, _png_description, _parameters, _invoke, _comfy):
        with suppress(*MALFORMED):
            found = source(image)
            text = decode_text(found.strip(b"\0"), code_page)[0] if isinstance(found, bytes) else found
            if not CAMERA_DEFAULT.fullmatch(text := text.strip("\0 \r\n")):
                return text
    raise ValueError("the file's metadata has no description, and no prompt or several different ones")


def _png_text(image: Image.Image) -> Mapping[str, str]:
    return getattr(image, "text", {})


def _xmp(image: Image.Image) -> str:
    """The first language of `dc:description`. Pillow's own parser needs another package."""
    packet = image.info["xmp"].decode()
    description = packet.partition("<dc:description")[2].partition("</dc:description>")[0]
    return html.unescape(description.partition("<rdf:li")[2].partition(">")[2].partition("<")[0])


def _iptc(image: ImageFile) -> Any:
    return (IptcImagePlugin.getiptcinfo(image) or {})[IPTC_CAPTION]


def _exif(image: Image.Image) -> bytes:
    text = image.getexif()[ExifTags.Base.ImageDescription].encode("latin-1")  # As Pillow decoded it.
    return b"" if text.lower().startswith((b"workflow:", b"prompt:")) else bytes(text)  # ComfyUI's, in a WebP.


def _png_description(image: Image.Image) -> str:
    return _png_text(image)["Description"]


def _parameters(image: Image.Image) -> str:
    """AUTOMATIC1111 and Forge write text. Fooocus and SwarmUI write JSON under the same key."""
    if not (text := _png_text(image).get("parameters")):
        comment = image.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment]
        text = comment[8:].decode("utf-16-be" if comment.startswith(b"UNICODE") else "utf-8")
    if re.match(r'{\s*"', text):
        settings = json.loads(text)
        return NETWORK_TAG.sub("", settings.get("sui_image_params", settings)["prompt"])
    end = AFTER_PROMPT.search(text)  # Without such a line, the text is some other program's comment.
    return NETWORK_TAG.sub("", text[: end.start()]) if end else ""


def _invoke(image: Image.Image) -> Any:
    return json.loads(_png_text(image)["invokeai_metadata"])["positive_prompt"]


def _comfy(image: Image.Image) -> str:
    """The text that reaches the samplers' positive input, if there is only one."""
    graph = json.loads(_png_text(image).get("prompt") or image.getexif()[ExifTags.Base.Model].removeprefix("prompt:"))
    (text,) = set(_positive_texts(graph))
    return text


def _positive_texts(graph: Mapping[str, Any]) -> Iterator[str]:
    """An input is a value, or a link: a list of a node's id and the number of its output."""
    starts = (
        node["inputs"].get("conditioning" if node["class_type"] == "BasicGuider" else "positive")
        for node in graph.values()
    )
    pending, seen = [link[0] for link in starts if isinstance(link, list)], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        inputs = graph[node]["inputs"]
        text = next((inputs[name] for name in COMFY_TEXT_INPUTS if inputs.get(name)), None)
        if text:  # A linked text is known only if it comes from a constant.
            yield text if isinstance(text, str) else graph[text[0]]["inputs"]["value"]
        links = (link for name, link in inputs.items() if name.startswith(("positive", "conditioning")))
        pending += (link[0] for link in links if isinstance(link, list))

"""The pieces of HTML that only the live page has."""

from tunerd.report.html import text
from tunerd.report.pictures import clip_player, is_clip
from tunerd.report.run_data import RunData
from tunerd.ui.query import address
from tunerd_proto.v1 import Artifact


def live(name: str, html: str, tag: str = "div") -> str:
    """A part that the script keeps current. Text fields and the slider must be outside such parts."""
    return f'<{tag} class="live" id="{name}">{html}</{tag}>'


def button(label: str, action: str = "", *, enabled: bool = True) -> str:
    """With `action`, the script posts the button's form to that action."""
    posts = f' formaction="{action}"' if action else ""
    return f"<button{posts}{'' if enabled else ' disabled'}>{text(label)}</button>"


def run_link(run_id: str) -> str:
    return f'<a href="{text(address("run", run=run_id))}">{text(run_id)}</a>'


def linked_image(data: RunData, artifact: Artifact, alt: str) -> str:
    source = address("image", run=data.handle.id, name=artifact.name, sha256=artifact.sha256)
    if is_clip(artifact):
        return clip_player(source, alt)
    return f'<a href="{text(source)}"><img alt="{text(alt)}" src="{text(source)}" loading="lazy"></a>'

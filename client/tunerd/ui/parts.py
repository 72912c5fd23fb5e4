"""The pieces of HTML that only the live page has."""

from tunerd.report.html import text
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
    source = text(address("image", run=data.handle.id, name=artifact.name, sha256=artifact.sha256))
    return f'<a href="{source}"><img alt="{text(alt)}" src="{source}" loading="lazy"></a>'

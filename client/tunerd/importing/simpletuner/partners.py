"""Turns SimpleTuner's conditioning datasets into a dataset's masks, references or ControlNet images."""

from dataclasses import dataclass, field
from typing import Any

from tunerd.importing.simpletuner.backends import Backend, put_location
from tunerd.importing.simpletuner.files import Config
from tunerd.importing.translation import NOT_NEEDED, TRANSLATED, Settings
from tunerd.importing.trees import as_list

NO_ROLE = "in tunerd, this model and method take no such images; remove it to train without them"


@dataclass(frozen=True)
class Run:
    """What the datasets need to know of the run. With only a file of datasets, the method is empty."""

    config: Config
    shared: dict[str, Any] = field(default_factory=dict)  # The flags that a dataset takes unless it has its own.
    method: str = ""
    edits: bool = False

    def role_of(self, conditioning_type: str) -> str:
        """The dataset's key for such images, or nothing if the run cannot use them."""
        if conditioning_type in ("mask", "segmentation"):
            return "masks"
        if not self.method:
            return "references" if conditioning_type.startswith("reference") else "conditioning"
        return "conditioning" if self.method == "controlnet" else "references" if self.edits else ""


def with_partners(backend: Backend, run: Run, backends: list[Backend], key: str) -> list[dict[str, Any]]:
    """Returns the dataset; or, where SimpleTuner picks one of several references at random, a dataset for each."""
    settings, by_id = backend.settings, {each.id: each for each in backends if not each.is_disabled}
    _lose_generated(settings, backend.names, run, key)
    folders: dict[str, list[str]] = {}
    for name in map(str, as_list(settings.get("conditioning_data"))):
        if not (partner := by_id.get(name)):
            settings.lose("conditioning_data", f"no enabled dataset has the id {name}")
        elif not (role := run.role_of(partner.settings.text("conditioning_type"))):
            settings.lose("conditioning_data", NO_ROLE)
        elif folder := put_location(partner, run.config, f"{key}.{role}"):
            folders.setdefault(role, []).append(folder)
    if folders:
        settings.note(TRANSLATED, " and ".join(folders), "conditioning_data")
    references = folders.pop("references", [])
    for role, (first, *others) in folders.items():
        settings.put(role, first)
        if others:
            settings.lose("conditioning_data", f"a dataset has only one folder of {role}", f"{key}.{role}")
    if not references:
        return [backend.dataset]
    is_combined = settings.text("conditioning_multidataset_sampling") == "combined"
    groups = [references] if is_combined else [[each] for each in references]
    return [backend.dataset | {"references": group} for group in groups]


def _lose_generated(settings: Settings, names: list[str], run: Run, key: str) -> None:
    """With `conditioning`, SimpleTuner derives the images itself, for example as Canny edges."""
    options = [name for name in names if name.startswith("conditioning.")]
    types = [name for name in options if name.endswith(".type") and ".params." not in name]
    for name in types:
        if role := run.role_of(settings.text(f"{name.removesuffix('type')}conditioning_type")):
            why = "tunerd does not generate these images, so give a folder of them under the target images' names"
            settings.lose(name, why, f"{key}.{role}")
        else:
            settings.lose(name, NO_ROLE)
    settings.note(NOT_NEEDED, "it says how to generate the images", *(each for each in options if each not in types))

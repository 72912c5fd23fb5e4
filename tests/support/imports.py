"""For the tests of the importers."""


def noted(translation, kind=None):
    """The settings that have a note of this kind, or of any."""
    return {note.setting.partition(" ")[0] for note in translation.notes if kind in (None, note.kind)}


def setting_names(value, name=""):
    """The dotted name of every value in nested settings."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        return {name}
    return {each for key, inner in value.items() for each in setting_names(inner, f"{name}.{key}".lstrip("."))}

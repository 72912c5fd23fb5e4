"""Adds to the list of what users' programs may rely on, beside the protos. No line of it is ever removed."""

import inspect
from pathlib import Path

import click

import tunerd
from tunerd.cli import tunerd as cli
from tunerd_server.__main__ import main as serve
from tunerd_server.restore import main as restore
from tunerd_server.telemetry.gpus import GpuCollector
from tunerd_server.telemetry.metrics import Metrics
from tunerd_trainer.models.families import FAMILIES
from tunerd_trainer.spec.exports import DTYPES, FORMATS
from tunerd_trainer.spec.values import CHOICES, OPTIONAL_CHOICES

RELEASED = Path(__file__).parents[1] / "tests" / "released" / "surface.txt"


def commands(group=cli, name="tunerd"):
    for word, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} {word}")
        else:
            yield f"{name} {word}", {"serve": serve, "restore": restore}.get(word, command)


def metrics():
    """Each one's name, type, labels and meaning."""
    exported = Metrics()
    for metric in (each for each in exported.registry._collector_to_names if hasattr(each, "_labelnames")):
        (family,) = metric.describe()
        name = f"{family.name}_total" if family.type == "counter" else family.name
        yield name, family.type, metric._labelnames, family.documentation
    for family in GpuCollector([]).collect():
        yield family.name, family.type, family._labelnames, family.documentation


def surface():
    for name, command in commands():
        arguments = (
            each.human_readable_name.removesuffix("...") for each in command.params if isinstance(each, click.Argument)
        )
        yield f"command {' '.join([name, *arguments])}"
        options = (each for each in command.params if isinstance(each, click.Option) and not each.hidden)
        yield from (f"flag {name} {flag}" for each in options for flag in each.opts + each.secondary_opts)
    yield from (f"metric {name} {kind} {' '.join(labels)}".strip() for name, kind, labels, _ in metrics())
    choices = CHOICES | OPTIONAL_CHOICES | {"export.format": FORMATS, "export.dtype": DTYPES, "family": FAMILIES}
    yield from (f"value {key} {value}" for key, values in choices.items() for value in values)
    for name, thing in ((name, getattr(tunerd, name)) for name in tunerd.__all__):
        if hasattr(thing, "exit_code"):
            yield f"error {name} of {thing.__bases__[0].__name__}, with exit code {thing.exit_code}"
        elif not name.endswith("Handle"):  # Only the client makes those.
            yield from _signature(name, thing)
        for method, function in inspect.getmembers(thing, inspect.isfunction) if name != "Credentials" else ():
            yield from () if method.startswith("_") else _signature(f"{name}.{method}", function)


def _signature(name, function):
    yield f"python {name}"
    for place, each in enumerate(
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ):
        position = "" if each.kind == each.KEYWORD_ONLY else f"{place}: "
        yield f"python {name}({position}{each.name}{'' if each.default is each.empty else f'={each.default!r}'})"


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*RELEASED.read_text().splitlines(), *surface()})))

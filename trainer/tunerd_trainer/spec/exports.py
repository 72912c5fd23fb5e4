"""The defaults and checks of an export's options."""

import re
from collections.abc import Iterator

from tunerd_proto.dataset_files import model_paths
from tunerd_proto.v1 import ExportSpec, Problem, RunSpec
from tunerd_trainer.core.choices import ADAPTERS
from tunerd_trainer.models.family_facts import FamilyFacts
from tunerd_trainer.problems import fixable
from tunerd_trainer.spec.values import choice_problems
from tunerd_trainer.storage import s3
from tunerd_trainer.storage.interface import HUB_SCHEME
from tunerd_trainer.storage.paths import url_error

FORMATS, DTYPES = ("auto", "diffusers", "kohya"), ("fp32", "fp16", "bf16")


def export_options(spec: RunSpec, asked: ExportSpec) -> ExportSpec:
    """Options that `asked` leaves out come from the spec, except for the path."""
    options = ExportSpec(format="auto", ema=True, private=True)
    options.MergeFrom(spec.export)
    options.path = ""
    options.MergeFrom(asked)
    options.ema &= bool(spec.ema.decay)
    return options


def option_problems(options: ExportSpec, spec: RunSpec, family: FamilyFacts | None) -> Iterator[Problem]:
    method, inputs = spec.method, [getattr(owner, key) for owner, key in model_paths(spec)]
    yield from _path_problems(options.path)
    if options.path.rstrip("/") in (HUB_SCHEME + "/".join(path.split("/")[:2]) for path in inputs if path):
        reason, fix = "The run reads its model from that repository.", "Export to another repository."
        yield Problem(code="BAD_PATH", field="export.path", reason=reason, fix=fix)
    yield from choice_problems("export.format", options.format, FORMATS, "; diffusers and ComfyUI both load auto")
    yield from choice_problems("export.dtype", options.dtype or DTYPES[0], DTYPES)
    if options.format == "kohya" and (method not in ADAPTERS or (family and not family.web_uis)):
        subject = f"a {family.name} adapter" if family and method in ADAPTERS else f"the result of {method}"
        reason = f"No program reads {subject} in the kohya format."
        yield fixable("FORMAT_UNSUPPORTED", "export.format", reason, ["export.format=auto"])


def export_taken(url: str) -> Problem:
    fix = "Use another path. To overwrite it, set export.force in a new run, or use `tunerd download ID URL --force`."
    reason = f"{url} already exists, and was not written by this run or has been changed since."
    return Problem(code="OUTPUT_TAKEN", field="export.path", reason=reason, fix=fix, overrides=["export.force=true"])


def _path_problems(path: str) -> Iterator[Problem]:
    fault = url_error(path, (s3.SCHEME, HUB_SCHEME)) if "://" in path else "it is not a URL"
    if not fault and path.startswith(HUB_SCHEME) and not re.fullmatch(r"hf://\w[\w.-]*/\w[\w.-]*/?", path, re.ASCII):
        fault = "it does not name one repository"
    if path and fault:
        fix = "Give s3://BUCKET/PREFIX or hf://OWNER/REPO. For a folder, use `tunerd download`."
        yield Problem(code="BAD_PATH", field="export.path", reason=f"The export path is invalid: {fault}.", fix=fix)

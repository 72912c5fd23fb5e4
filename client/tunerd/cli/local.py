"""The commands that run a daemon on this machine."""

import importlib.util
import os
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tunerd.cli import formats
from tunerd.cli.options import FOLDER, force_option, json_option, keep_data_option, with_spec
from tunerd.cli.progress import following
from tunerd.cli.resuming import digest, pause_earlier_runs, start_or_resume
from tunerd.client.client import Client
from tunerd.client.downloads import is_one_file
from tunerd.client.handles import RunHandle
from tunerd.client.output_folders import RUN_ID, STATE, point_to_state, training_daemon
from tunerd.client.private_daemon import server_command
from tunerd.client.saving import require_not_inputs, require_replaceable, require_unedited, result_files_in
from tunerd.errors import FailedError, GateError, RefusedError, UnreachableError
from tunerd.report.files import REPORT_FILES, write_report
from tunerd.report.run_data import RunData
from tunerd_proto.units import byte_count
from tunerd_proto.v1 import Problem, Run, RunSpec

STOPPED_EXIT_CODE = 143


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def serve(flags: tuple[str, ...]) -> None:
    """Run the daemon."""
    os.execv(sys.executable, [*server_command(), *flags])


@click.command()
@with_spec
@click.option("--output", type=FOLDER, required=True, help="Where to save the LoRA file or the pipeline.")
@click.option("--state-dir", type=FOLDER, help="The folder for checkpoints and the cache. Default: OUTPUT/.tunerd.")
@click.option("--metrics-listen", metavar="HOST:PORT", default="off", help="Serve /metrics here.")
@click.option("--cache-size", type=byte_count, metavar="SIZE", help="Cache limit, such as 200GB, as for `serve`.")
@click.option("--report", type=FOLDER, help="Write report.html and summary.md here when the run succeeds or fails.")
@keep_data_option
@force_option
@json_option
def train(
    spec: RunSpec,
    output: Path,
    state_dir: Path | None,
    metrics_listen: str,
    cache_size: int | None,
    report: Path | None,
    keep_data: bool,
    force: bool,
    as_json: bool,
) -> None:
    """Train SPEC to its end on a private daemon.

    Ctrl-C or SIGTERM saves the run and exits with 143. The same command resumes the run, with any changed files and
    any change to SPEC that `swap` or `update` could make. A finished run can be given more steps or another
    export.format. With PET_NODE_RANK above 0, this machine joins node 0's run until that finishes.

    \b
    tunerd train spec.yaml --output out --set steps=500
    """
    server_command()
    if is_one_file(output):
        raise click.UsageError(
            f"--output must be a folder, as it also stores checkpoints. Try {output.with_suffix('')}"
        )
    require_not_inputs(result_files_in(output, spec.method), spec)
    require_unedited(report / name for name in REPORT_FILES if report and not force)
    output.mkdir(parents=True, exist_ok=True)
    # One state folder may serve several outputs, which then share its cache.
    run_id = f"{RUN_ID}-{digest(os.fsencode(output.resolve()))}" if state_dir else RUN_ID
    state_dir = state_dir or output / STATE
    run_folder = state_dir / "runs" / run_id
    if os.environ.get("PET_NNODES") and os.environ.get("PET_NODE_RANK", "").strip("0 "):
        os.execv(sys.executable, [*server_command(), "--state-dir", str(state_dir)])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            training_daemon(state_dir, metrics_listen, cache_size) as address,
            Client(address, reconnect_seconds=0) as client,
        ):
            earlier = pause_earlier_runs(client, run_id)
            if not force:  # Refuse now, and not after hours of training.
                exported = client.run(run_id).artifacts("exports/", with_pruned=True) if earlier else ()
                require_replaceable(result_files_in(output, spec.method), {each.sha256 for each in exported})
            run, seen = start_or_resume(client, spec, run_id, earlier, keep_data=keep_data)
            point_to_state(output, state_dir, run_id)
            with following(run, after=seen) as screen:
                finished = _finish(run, report, run_folder, force)
                paths = run.download(output, **_export_options(spec), on_bytes=screen.transfer, force=force)
    except KeyboardInterrupt:
        click.echo(f"Stopped. The same command resumes the run. Its log: {run_folder / 'log.txt'}", err=True)
        sys.exit(STOPPED_EXIT_CODE)
    except UnreachableError as error:
        raise FailedError(f"The daemon died; see {state_dir / 'daemon.log'}. The same command resumes.") from error
    if finished.HasField("last_validation"):
        click.echo(f"The validation images are in {run_folder / 'validations'}", err=True)
    if finished.HasField("best") and finished.best.step != finished.outcome.step:
        fetch = f"tunerd download {shlex.quote(str(output))} FOLDER --step best"
        click.echo(f"This is step {finished.outcome.step}. The best is step {finished.best.step}: {fetch}", err=True)
    formats.show(finished, as_json, formats.saved_line(paths, output))


@click.command()
@click.option("--output", type=FOLDER, default="tunerd-demo", show_default=True, help="The folder for all output.")
@click.option("--pretrained", is_flag=True, help="Fine-tune a published model (143 MB) on photographs.")
def demo(output: Path, pretrained: bool) -> None:
    """Try tunerd from start to end, in a few minutes on a CPU. Nothing is downloaded without --pretrained.

    \b
    tunerd demo --output tunerd-demo
    """
    server_command()
    if pretrained and not importlib.util.find_spec("skimage"):
        reason = "The demo's photographs come with scikit-image, which is not installed."
        fix = "Install tunerd[server,demo] from where you installed tunerd. In a clone: pip install '.[server,demo]'"
        raise RefusedError(problems=[Problem(code="EXTRA_MISSING", reason=reason, fix=fix)])
    from tunerd.demo import digits, faces, tour

    root = click.get_current_context().find_root().command
    chosen = faces.TOUR if pretrained else digits.TOUR
    tour.run_tour(chosen, output, lambda arguments: root.main(arguments, standalone_mode=False))


def _export_options(spec: RunSpec) -> dict[str, Any]:
    """Sets the defaults explicitly, since the run may have been started with other export options."""
    return {"format": "auto", "ema": True} | {
        field.name: value for field, value in spec.export.ListFields() if field.name in ("format", "dtype", "ema")
    }


def _finish(run: RunHandle, report: Path | None, folder: Path, force: bool) -> Run:
    if report:
        with suppress(FailedError):
            run.wait()
        click.echo(f"Saved {' and '.join(map(str, write_report(RunData(run.id, run), report, force=force)))}", err=True)
    try:
        return run.wait()
    except GateError as error:
        summary = f"The run missed a quality gate. Its result is kept in {folder / 'exports'}"
        raise GateError(summary, error.problems) from None


COMMANDS = (serve, train, demo)

"""The commands."""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, cast

import typer

from .. import __version__
from ..errors import WrongUse
from . import options as o
from . import output
from .help import Group, PlainCommand
from .reporting import Reporting

if TYPE_CHECKING:
    from ..protocol.plan import Command
    from .planning import Settings

# What we do not know may be the script's, and gets a message that says where it belongs.
_PASS_UNKNOWN = {"ignore_unknown_options": True}
_STATUSES = "Exit status: 0 nothing found; 1 findings; 2 wrong use; 3 incomplete; 130 interrupted."

app = typer.Typer(
    cls=Group,
    help="Find DataLoader, worker, rank and GPU failures before a long training job starts.",
    epilog=_STATUSES,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_command = partial(app.command, cls=PlainCommand, epilog=_STATUSES)
_before_job = partial(_command, context_settings=_PASS_UNKNOWN, rich_help_panel="Before a job")
_around_job = partial(_command, rich_help_panel="Around a job")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ddpdoctor {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@_before_job()
def check(
    context: typer.Context,
    words: o.Words = None,
    module: o.Module = None,
    collate: o.Collate = None,
    batch_size: o.BatchSize = None,
    python: o.Python = None,
    nproc: o.Nproc = None,
    world_size: o.WorldSize = None,
    accelerator: o.Accelerator = o.AcceleratorKind.auto,
    shape_only: o.ShapeOnly = None,
    stop_at: o.Stop = o.StopAt.step,
    workers: o.Workers = None,
    start_methods: o.StartMethods = None,
    timeout: o.Timeout = None,
    sample_timeout: o.SampleTimeout = None,
    allow_write: o.AllowWrite = None,
    offline: o.Offline = False,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
    verbose: o.Verbose = False,
) -> None:
    """Run every loader of a script under each start method and several worker counts."""
    _examine(context)


@_before_job()
def scan_dataset(
    context: typer.Context,
    words: o.Words = None,
    module: o.Module = None,
    collate: o.Collate = None,
    batch_size: o.BatchSize = None,
    python: o.Python = None,
    nproc: o.Nproc = None,
    world_size: o.WorldSize = None,
    accelerator: o.Accelerator = o.AcceleratorKind.auto,
    shape_only: o.ShapeOnly = None,
    stop_at: o.Stop = o.StopAt.step,
    timeout: o.Timeout = None,
    sample_timeout: o.SampleTimeout = None,
    max_memory: o.MaxMemory = None,
    limit: o.Limit = None,
    sample: o.Sample = None,
    shard: o.Shard = None,
    num_classes: o.NumClasses = None,
    ignore_label: o.IgnoreLabel = None,
    state: o.State = None,
    resume: o.Resume = False,
    bad_list: o.BadList = None,
    allow_write: o.AllowWrite = None,
    offline: o.Offline = False,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
    verbose: o.Verbose = False,
) -> None:
    """Load every sample of every dataset, and name those that crash, hang or are invalid."""
    _examine(context)


@_before_job()
def rehearse(
    context: typer.Context,
    words: o.Words = None,
    module: o.Module = None,
    python: o.Python = None,
    nproc: o.Nproc = None,
    world_size: o.WorldSize = None,
    accelerator: o.Accelerator = o.AcceleratorKind.auto,
    shape_only: o.ShapeOnly = None,
    workers: o.Workers = None,
    start_methods: o.StartMethods = None,
    steps: o.Steps = None,
    epochs: o.Epochs = None,
    max_batch_size: o.MaxBatch = None,
    gpu_memory: o.GpuMemory = None,
    resume_args: o.ResumeArgs = None,
    timeout: o.Timeout = None,
    sample_timeout: o.SampleTimeout = None,
    allow_write: o.AllowWrite = None,
    offline: o.Offline = False,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
    verbose: o.Verbose = False,
) -> None:
    """Play the whole job in miniature: a few steps on several ranks, to its end and a resume."""
    _examine(context)


@_before_job("all")
def everything(
    context: typer.Context,
    words: o.Words = None,
    module: o.Module = None,
    collate: o.Collate = None,
    batch_size: o.BatchSize = None,
    python: o.Python = None,
    nproc: o.Nproc = None,
    world_size: o.WorldSize = None,
    accelerator: o.Accelerator = o.AcceleratorKind.auto,
    shape_only: o.ShapeOnly = None,
    workers: o.Workers = None,
    start_methods: o.StartMethods = None,
    steps: o.Steps = None,
    epochs: o.Epochs = None,
    max_batch_size: o.MaxBatch = None,
    gpu_memory: o.GpuMemory = None,
    resume_args: o.ResumeArgs = None,
    timeout: o.Timeout = None,
    sample_timeout: o.SampleTimeout = None,
    max_memory: o.MaxMemory = None,
    limit: o.Limit = None,
    sample: o.Sample = None,
    num_classes: o.NumClasses = None,
    ignore_label: o.IgnoreLabel = None,
    state: o.State = None,
    resume: o.Resume = False,
    bad_list: o.BadList = None,
    allow_write: o.AllowWrite = None,
    offline: o.Offline = False,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
    verbose: o.Verbose = False,
) -> None:
    """Check, rehearse and scan in one report: the gate before a long job."""
    _examine(context)


@_around_job()
def env(
    context: typer.Context,
    python: o.Python = None,
    timeout: o.PeerTimeout = None,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    notes: o.Notes = False,
) -> None:
    """Describe this container. Under torchrun, compare all nodes and time a real all-reduce."""
    from . import environment

    raise typer.Exit(environment.run(python, timeout, Reporting.take_from(dict(context.params))))


@_around_job()
def attach(
    context: typer.Context,
    pid: Annotated[int, typer.Argument(min=1, help="The launcher, or any rank or worker.")],
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to watch.")] = 6,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
) -> None:
    """Say who waits for whom in a job that is hanging right now. The job is only read."""
    from .. import diagnosis
    from ..runner.attach import sample

    o.require_positive(seconds=seconds)
    reporting, checks = Reporting.take_from(dict(context.params)), diagnosis.load_checks()
    policy = reporting.prepare(checks)
    sampled = sample(pid, seconds)
    reporting.save_evidence(sampled, checks)
    raise typer.Exit(reporting.deliver(diagnosis.diagnose(sampled, checks, policy)))


@_around_job(context_settings=_PASS_UNKNOWN)
def fix(
    context: typer.Context,
    words: o.Words = None,
    apply: Annotated[bool, typer.Option("--apply", help="Write the verified patches.")] = False,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse", help="Examine as rehearse does, which finds faults in training."
        ),
    ] = False,
    module: o.Module = None,
    collate: o.Collate = None,
    batch_size: o.BatchSize = None,
    python: o.Python = None,
    nproc: o.Nproc = None,
    world_size: o.WorldSize = None,
    accelerator: o.Accelerator = o.AcceleratorKind.auto,
    shape_only: o.ShapeOnly = None,
    stop_at: o.Stop = o.StopAt.step,
    workers: o.Workers = None,
    start_methods: o.StartMethods = None,
    timeout: o.Timeout = None,
    sample_timeout: o.SampleTimeout = None,
    allow_write: o.AllowWrite = None,
    offline: o.Offline = False,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    evidence: o.Evidence = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
    verbose: o.Verbose = False,
) -> None:
    """Print a patch that was tried and cured its finding. The report goes to stderr."""
    from .fix import run

    settings, reporting = _settings(context, "apply", "rehearse")
    raise typer.Exit(run("rehearse" if rehearse else "check", apply, settings, reporting))


@_around_job(epilog="Exit status for a log: 1 a cause was found; 3 none was.")
def explain(
    context: typer.Context,
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[CHECK | LOG | -]",
            help="A check's name, a log file, or - for stdin. Without one, the checks are listed.",
            autocompletion=o.check_names,
        ),
    ] = None,
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
) -> None:
    """Print a check's page, or find the cause of each crash in a log."""
    from .explain import run

    raise typer.Exit(run(subject, Reporting.take_from(dict(context.params))))


@_around_job()
def report(
    context: typer.Context,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files saved with --json or --evidence.")
    ],
    json: o.Json = None,
    sarif: o.Sarif = None,
    markdown: o.Markdown = None,
    html: o.Html = None,
    bad_list: o.BadList = None,
    fail_on: o.Fail = None,
    ignore: o.Ignore = None,
    require_complete: o.RequireComplete = False,
    notes: o.Notes = False,
) -> None:
    """Render saved reports or diagnose saved evidence, merging several, such as a scan's shards."""
    from .report import run

    raise typer.Exit(run(files, Reporting.take_from(dict(context.params))))


def _settings(context: typer.Context, *own: str) -> tuple[Settings, Reporting]:
    from . import examine, planning  # not needed for --help

    known = [name for parameter in context.command.params for name in parameter.opts]
    examine.reject_stray_options(context.params["words"] or (), known)
    parameters = {name: value for name, value in context.params.items() if name not in own}
    reporting = Reporting.take_from(parameters)
    return planning.Settings(**parameters), reporting


def _examine(context: typer.Context) -> None:
    from .examine import run

    raise typer.Exit(run(cast("Command", context.info_name), *_settings(context)))


def main() -> None:
    output.open_streams()
    try:
        app(prog_name="ddpdoctor")
    except WrongUse as error:
        output.complain(str(error), error.hint)
        sys.exit(2)
    except Exception as error:
        if os.environ.get("DDPDOCTOR_DEBUG"):
            raise
        hint = "This is not your script's fault. DDPDOCTOR_DEBUG=1 shows the traceback."
        output.complain(f"ddpdoctor itself failed: {error!r}", hint)
        sys.exit(3)

"""The `moecl-nb` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import gc
import json
import sys
from contextlib import nullcontext, redirect_stdout
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from moecl_nb.errors import InputError, MoeclError

app = typer.Typer(
    help="Check, learn and use Mixing Expertise with Confidence: continual learning on a frozen CLIP.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Profile = Annotated[str, typer.Option(help="demo, laptop, overnight or paper.")]
Data = Annotated[Path | None, typer.Option(envvar="MOECL_DATA", help="A folder with one subfolder per dataset.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; repeatable.")]
Model = Annotated[Path, typer.Argument(help="The model's folder.")]
Out = Annotated[Path, typer.Option(help="Where the results go.")]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"moecl-nb {version('moecl-nb')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _settings(assignments: list[str] | None) -> dict[str, str]:
    if bad := [text for text in assignments or [] if "=" not in text]:
        raise InputError(f"--set takes KEY=VALUE, such as depth=4, not {bad[0]!r}.")
    return {key.strip(): value for key, value in (text.split("=", 1) for text in assignments or [])}


def _listed(heading: str, lines: list[str]) -> str:
    return "\n- ".join([heading, *lines])


@app.command()
def run(
    benchmark: Annotated[str, typer.Argument(help="Such as digits or cifar100, or your own folder or CSV.")],
    method: Annotated[
        str | None, typer.Option(help="A name, or FILE.py:CLASS. [default: moe-released; for a folder, moe-plus]")
    ] = None,
    steps: Annotated[int | None, typer.Option(help="How many steps to split the benchmark into.")] = None,
    seed: Annotated[int | None, typer.Option(help="[default: 0]")] = None,
    profile: Profile = "laptop",
    data: Data = None,
    assignments: Set = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run one method on one benchmark, and print its metrics."""
    from moecl_nb.cli import own_data
    from moecl_nb.data import benchmarks
    from moecl_nb.settings import Settings

    tags = benchmarks.tags(benchmark, steps)
    method = method or ("moe-plus" if "folder" in tags else "moe-released")
    overrides = _settings(assignments) | ({} if seed is None else {"seed": str(seed)})
    Settings.resolve("moe" if ":" in method else method, profile, tags, **overrides)
    reading = own_data.reading(Path(benchmark), "run", test=True) if "folder" in tags else nullcontext()
    with redirect_stdout(sys.stderr), reading:  # a user's method may print
        from moecl_nb.runs import job  # a misspelt setting or a wrong layout has stopped by now, before torch

        record = job.run(benchmark, method, steps=steps, profile=profile, data=data, **overrides)
    about, settings = record.describe(), record.settings
    if as_json:
        print(json.dumps(about))
        return
    print(
        f"{record.method} on {about['benchmark']}: {about['tasks']} tasks, {about['train_images']:,} training and "
        f"{about['test_images']:,} test images ({about['data']})\n"
        f"{profile} profile, {about['weights']}, depth {settings.depth}, seed {settings.seed}"
    )
    print(
        "  ".join(
            f"{name.upper() if name == 'bwt' else name.title()} {value:.2f}" for name, value in record.metrics.items()
        )
    )


@app.command()
def reproduce(
    notebooks: Annotated[list[str] | None, typer.Argument(help="Names, numbers or files. [default: all]")] = None,
    profile: Profile = "demo",
    data: Data = None,
    out: Out = Path("report"),
    assignments: Set = None,
    fan_out: Annotated[
        Literal["local", "slurm"] | None, typer.Option(help="First make the runs side by side, here or on a cluster.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the runs, downloads and time.")] = False,
) -> None:
    """Run the notebooks, and write their figures, tables and a report."""
    if fan_out and sys.platform == "win32":
        raise InputError("--fan-out needs Linux or macOS. Without it, the runs are made one after another.")
    from moecl_nb.cli import forecast
    from moecl_nb.report import reproduce as suite
    from moecl_nb.study.report_folder import report_folder

    configured = suite.configure(notebooks or [], profile, data, out, overrides := _settings(assignments))
    if dry_run:
        print(forecast.describe(configured))
        return
    if total := forecast.download_total(configured):
        print(total, file=sys.stderr)
    suite.fetch_demo_data(configured)
    if fan_out:
        from moecl_nb.report import cluster, plan

        if failures := cluster.fan_out(plan.jobs(configured), fan_out == "slurm", out):
            raise MoeclError(
                _listed(f"These runs failed; see {out / 'logs'}. The same command retries them:", failures)
            )
    if fan_out == "slurm" and overrides.get("device") != "cpu":
        overrides.pop("device", None)  # it was for the workers: the notebooks run here, where there may be no GPU
        configured = suite.configure(notebooks or [], profile, data, out, overrides)
    failures = suite.reproduce(configured, out)
    print(out.resolve() / report_folder(out).find("index.html"))
    if failures:
        raise MoeclError(_listed("Not everything ran:", failures))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Option(help="Where your copies of the notebooks live.")] = Path("moecl-notebooks"),
) -> None:
    """Open your own copies of the notebooks in JupyterLab. Other options go to JupyterLab."""
    from moecl_nb.report.notebooks import open_lab

    raise typer.Exit(open_lab(folder, context.args))


@app.command()
def learn(
    model: Model,
    images: Annotated[Path, typer.Argument(help="A folder with a subfolder per class, or a CSV of path and label.")],
    template: Annotated[str | None, typer.Option(help="This task's prompt, with {} for the class name.")] = None,
    assignments: Set = None,
) -> None:
    """Add one task to a model, creating the model if need be."""
    from moecl_nb.cli import own_data

    print(own_data.learn(model, images, template, _settings(assignments)))


@app.command()
def predict(
    model: Model,
    paths: Annotated[list[Path], typer.Argument(help="Images, folders, or CSVs with a path column.")],
    top: Annotated[int, typer.Option(min=1, metavar="K", help="Give the K best classes.")] = 1,
    assignments: Set = None,
) -> None:
    """Print a CSV of path, label, confidence and expert."""
    from moecl_nb.cli import own_data

    table, faults = own_data.predict(model, paths, _settings(assignments), top)
    sys.stdout.buffer.write(table.encode())
    if faults:
        raise MoeclError(_listed("These files have no row:", faults))


@app.command()
def show(model: Model) -> None:
    """List a model's tasks and classes."""
    from moecl_nb.cli import own_data

    print(own_data.describe(model))


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Delete it.")] = False) -> None:
    """Show the size of the cache, or clear it. Models, reports and files of your own are never touched."""
    from moecl_nb.cli import housekeeping

    print(housekeeping.clear() if clear else housekeeping.describe())


@app.command()
def benchmark(
    workload: Annotated[str | None, typer.Argument(help="A benchmark or folder, to time whole runs instead.")] = None,
    steps: Annotated[int | None, typer.Option(help="How many steps to split it into.")] = None,
    profile: Profile = "laptop",
    data: Data = None,
    assignments: Set = None,
) -> None:
    """Time each stage on this machine, against the floor that its matrix-product rate sets."""
    from moecl_nb.cli import speed
    from moecl_nb.runs.job import Job
    from moecl_nb.settings import Settings

    overrides = _settings(assignments)
    settings = Settings.resolve("moe-released", profile, **overrides)
    job = Job(workload or "", steps, "moe-released", profile, data, overrides)
    print((speed.whole_runs(job) if workload else speed.stages(settings)).to_string(index=False))


@app.command()
def full_scale(data: Data = None, out: Out = Path("report"), assignments: Set = None) -> None:
    """On a GPU: check the fast path, then time and score CIFAR-100 at the paper's scale."""
    from moecl_nb.cli.full_scale import check_and_run

    check_and_run(data, out, _settings(assignments))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # redirected on Windows, they are cp1252, which has no Δ
        cast(TextIOWrapper, stream).reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:2] in (["learn"], ["predict"]):  # open_clip would spend half a second importing it, for nothing
        sys.modules.setdefault("transformers", None)  # type: ignore[arg-type]
    gc.set_threshold(200_000)  # importing torch and its friends makes millions of objects that all stay
    try:
        app()
    except (MoeclError, OSError) as error:
        sys.exit(f"Error: {error}")
    finally:
        gc.freeze()  # nor need they be collected on the way out

"""The `bundle-builder` command line. Imports are deferred until a command runs, so that --help is instant."""

import os
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

import bundle_builder
from bundle.errors import UsageError
from bundle_builder.comparison import DEFAULT_MODELS, LANGUAGE_MODEL, STUDY_MODELS
from site_adapter.cli.runner import Scheduler, create_app, handle_errors

app = create_app("Train a clinical prediction model at home, and sign it into one file for other hospitals.")

PASSPHRASE_VARIABLE = "ALLOGRAPH_PASSPHRASE"
RunDirectory = Annotated[Path, typer.Argument(help="The directory that `train` wrote.", metavar="RUN")]
_MODELS_HELP = (
    f"By default {', '.join(DEFAULT_MODELS)}; with --first-codes or --by, {', '.join(STUDY_MODELS)}. "
    "Also: shipped, mlp, catboost, distilbert."
)
Device = Annotated[str, typer.Option(help="The PyTorch device for fine-tuning or a neural baseline, such as cuda.")]


def _read_passphrase(*, confirm: bool) -> str:
    if PASSPHRASE_VARIABLE in os.environ:
        return os.environ[PASSPHRASE_VARIABLE]
    if not sys.stdin.isatty():
        raise UsageError(f"There is no terminal to ask for the passphrase. Set {PASSPHRASE_VARIABLE}.")
    return str(typer.prompt("Passphrase", hide_input=True, confirmation_prompt=confirm))


@app.command()
@handle_errors
def demo(directory: Annotated[Path, typer.Argument(help="A new directory, or that of an earlier demo.")]) -> None:
    """Run every step, from training to validation, on two synthetic hospitals."""
    from bundle_builder.demo.walkthrough import run_demo

    run_demo(directory)


@app.command()
@handle_errors
def keygen(
    name: Annotated[str, typer.Argument(help="Writes NAME.key and NAME.pub.")],
    no_passphrase: Annotated[bool, typer.Option("--no-passphrase", help="Leave the private key unencrypted.")] = False,
) -> None:
    """Generate a signing key. The passphrase comes from a prompt or ALLOGRAPH_PASSPHRASE."""
    fingerprint = bundle_builder.keygen(name, None if no_passphrase else _read_passphrase(confirm=True))
    print(
        f"Keep {name}.key secret. Give sites {name}.pub, and confirm its fingerprint by another route:\n{fingerprint}"
    )


@app.command()
@handle_errors
def train(
    task: Annotated[Path, typer.Argument(help="task.yaml")],
    out: Annotated[Path, typer.Option(help="The run directory. It contains patient-level data, so it stays at home.")],
    site: Annotated[Path | None, typer.Argument(help="Home's site.yaml. A task's `equations` need none.")] = None,
    model: Annotated[Path | None, typer.Option(help="An existing model to ship, as an ONNX file.")] = None,
    image_weights: Annotated[Path | None, typer.Option(help="DenseNet-121 weights, or an ONNX embedder.")] = None,
    fine_tune: Annotated[int, typer.Option(min=0, help="Epochs of fine-tuning on home's images.")] = 0,
    device: Device = "cpu",
    scheduler: Scheduler = None,
) -> None:
    """Train, calibrate and test a model on home's extract, or package an existing one."""
    from site_adapter.cli.terminal import print_model_card

    trained = bundle_builder.train(
        task,
        site,
        out,
        model=model,
        image_weights=image_weights,
        fine_tune=fine_tune,
        device=device,
        scheduler=scheduler,
    )
    print_model_card(trained)
    print(f"\nNext: bundle-builder export {out} --key NAME.key --out model.bundle")


@app.command()
@handle_errors
def export(
    run: RunDirectory,
    key: Annotated[Path, typer.Option(help="The private key, NAME.key.")],
    out: Annotated[Path, typer.Option(help="The bundle to write.")],
    model_version: Annotated[
        int | None,
        typer.Option(min=1, help="Higher for a newer model. By default the time of training, like 20270131093000."),
    ] = None,
    expires: Annotated[datetime | None, typer.Option(formats=["%Y-%m-%d"], help="The last day of use.")] = None,
) -> None:
    """Check that a run is safe to share and gives the trained model's risks, and sign it into a bundle."""
    from bundle_builder.exporting.keys import is_key_encrypted

    passphrase = _read_passphrase(confirm=False) if is_key_encrypted(key) else None
    last_day = expires.date() if expires else None
    bundle = bundle_builder.export(run, key, out, passphrase=passphrase, model_version=model_version, expires=last_day)
    print(f"Wrote {out}, model version {bundle.manifest.model_version}.\nBundle id: {bundle.id}")


@app.command()
@handle_errors
def compare(
    run: RunDirectory,
    out: Annotated[Path | None, typer.Option(help="The page; by default comparison.html in the run.")] = None,
    models: Annotated[str | None, typer.Option(help=_MODELS_HELP, metavar="NAME,...")] = None,
    edges: Annotated[
        str,
        typer.Option(help="Try edges from demographics, procedures, diagnoses or any source.", metavar="SOURCE,..."),
    ] = "",
    first_codes: Annotated[str, typer.Option(help="Compare the first k codes with all codes.", metavar="K,...")] = "",
    by: Annotated[
        str, typer.Option(help="Train models on subgroups: by `diagnosis`, or a column of stays.", metavar="NAME,...")
    ] = "",
    site: Annotated[Path | None, typer.Option(help="Home's site.yaml, if it has moved since training.")] = None,
    effort: Annotated[
        float, typer.Option(help="Scales the baselines' training. Below 1, they are shown but not tested.")
    ] = 1.0,
    language_model: Annotated[str, typer.Option(help="A name on huggingface.co, or a directory.")] = LANGUAGE_MODEL,
    device: Device = "cpu",
) -> None:
    """Compare a run's model with the papers' baselines, on its own test period."""
    from bundle_builder.comparison.report import print_comparison

    result = bundle_builder.compare(
        run,
        page := out or run / "comparison.html",
        models=models,
        edges=edges,
        first_codes=first_codes,
        by=by,
        site=site,
        effort=effort,
        language_model=language_model,
        device=device,
    )
    print_comparison(result)
    print(f"Wrote {page}.")


@app.command()
@handle_errors
def pool(
    summaries: Annotated[
        list[Path], typer.Argument(help="The sites' files from `site-adapter share`.", metavar="SUMMARY...")
    ],
    out: Annotated[Path, typer.Option(help="The page to write: .html.")],
) -> None:
    """Put sites' results side by side, with a random-effects estimate."""
    from bundle_builder.pooling import print_pooled

    print_pooled(bundle_builder.pool(summaries, out))
    print(f"Wrote {out}.")

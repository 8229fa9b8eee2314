"""The `swap` function."""

import json
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from opscorrect.api.config import accept_config
from opscorrect.choices import DEFAULT_DECODER_STEPS, DEFAULT_OUTPUTS, DEFAULT_PAIR_COUNT
from opscorrect.datasets.options import compute_design_digests
from opscorrect.devices import choose_device
from opscorrect.errors import InputError
from opscorrect.inference.embed import calibrate_screen
from opscorrect.inference.inputs import get_run_design, get_run_source, open_training_screen
from opscorrect.inference.swap import decode_swapped_pairs
from opscorrect.outputs import FileOutput, Manifest, compute_fingerprint, create_manifest
from opscorrect.paths import PathInput, to_strings
from opscorrect.pl.swaps import Swaps
from opscorrect.progress import log
from opscorrect.runs.run import open_run

MAX_PAIR_COUNT = 10_000
_FIGURE_DPI = 130


@accept_config("swap")
def swap(
    run: PathInput = DEFAULT_OUTPUTS["train"],
    *,
    gene: str | Iterable[str] | None = None,
    pairs: int = DEFAULT_PAIR_COUNT,
    steps: int | None = None,
    out: PathInput | None = None,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Swaps | None:
    """Fit a decoder to a run, and decode pairs of cells with their `zc` and `zs` exchanged.

    Parameters
    ----------
    run
        A run on images, or the directory that `train` wrote.
    gene
        The perturbations whose cells are paired with controls from other batches. By default, the strongest.
    pairs
        Number of pairs.
    steps
        Training steps of the decoder. By default 500, or 5,000 on a GPU.
    out
        A .png file for the figure.
    seed
        Seed of the decoder and of the choice of cells.
    device
        "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
    force
        Whether to replace an existing `out`.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Swaps or None
        The original and decoded crops. None if `out` is already up to date.

    Raises
    ------
    InputError
        If the run has no images, its screen has changed, or no usable cell has `gene`.
    """
    torch_device = choose_device(device)
    trained_run = open_run(run)
    targets = to_strings(gene)
    step_count = DEFAULT_DECODER_STEPS[torch_device.type] if steps is None else steps
    if get_run_source(trained_run).features:
        raise InputError(f"{trained_run.path} was trained on a table of features, so it has no images to draw.")
    if not (1 <= pairs <= MAX_PAIR_COUNT and step_count >= 1):
        raise InputError(
            f"--pairs must be from 1 to {MAX_PAIR_COUNT:,}, and --steps 1 or more, not {pairs} and {step_count}."
        )
    if out is not None and Path(out).suffix.lower() != ".png":
        raise InputError(f"--out must end in .png, unlike {out}.")

    dataset = open_training_screen(trained_run)
    design = get_run_design(trained_run)
    key = compute_fingerprint(trained_run.digest, targets, pairs, step_count, seed, *compute_design_digests(design))
    output = None if out is None else FileOutput(out, "swap", key, [trained_run], read_manifest=_read_png_manifest)
    if output and output.is_up_to_date(force):
        return None
    screen = calibrate_screen(trained_run, dataset, design, torch_device)
    rows, decoded = decode_swapped_pairs(screen, targets, pairs, step_count, seed)
    swaps = Swaps(screen.cells.iloc[rows.ravel()], dataset.channels, *decoded)
    if output:
        with output.stage_output() as directory:
            metadata = {"opscorrect": json.dumps(create_manifest("swap", key))}
            swaps.figure().savefig(output.get_staged_path(directory), format="png", dpi=_FIGURE_DPI, metadata=metadata)
        log.info(f"Wrote {out}.")
    return swaps


def _read_png_manifest(path: Path) -> Manifest | None:
    try:
        with Image.open(path) as image:
            return dict(json.loads(image.info["opscorrect"]))
    except (OSError, KeyError):
        return None

"""The `demo` function."""

from pathlib import Path

from opscorrect.api.config import accept_config
from opscorrect.api.embed import write_embeddings
from opscorrect.api.evaluate import evaluate
from opscorrect.api.simulate import simulate
from opscorrect.api.train import train
from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.devices import choose_device
from opscorrect.evaluation.evaluation import Evaluation
from opscorrect.paths import PathInput

CELL_COUNT = 48_000
GENE_COUNT = 120


@accept_config("demo")
def demo(
    out: PathInput = DEFAULT_OUTPUTS["demo"],
    *,
    seed: int = 0,
    device: str | None = None,
    force: bool = False,
    config: PathInput | None = None,
) -> Evaluation:
    """Simulate a small screen, then train on it, embed it and score it with default settings.

    Parameters
    ----------
    out
        Directory for the screen, the run, the embeddings and the report.
    seed
        Seed of the simulation and of training.
    device
        "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
    force
        Whether to replace the existing outputs in `out`.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Evaluation
        The scores and the verdict.

    Raises
    ------
    InputError
        If `device` is unavailable, or `out` holds a demo with another seed and `force` is False.
    """
    choose_device(device)  # An invalid device is refused before the simulation.
    directory = Path(out)
    simulate(directory, cells=CELL_COUNT, genes=GENE_COUNT, seed=seed, force=force)
    run = train(plates=directory / "plates.zarr", out=directory / "run", seed=seed, device=device, force=force)
    embeddings = write_embeddings(run, out=directory / "embeddings.h5ad", device=device, force=force)
    return evaluate(embeddings, corum=directory / "complexes.tsv", out=directory / "report", force=force)

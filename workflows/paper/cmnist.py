"""Colored MNIST: SCBD and its baselines, with one budget and each rule for selecting alpha.

Writes results.csv, summary.csv, sweep.csv, curve.png and swap.png. The same command continues a stopped run.
"""

from pathlib import Path
from typing import Any

import click
import runner
from fitting import Budget
from tasks import ColoredMNIST

_BUDGET = Budget("three_convolutions", steps=700, batch_size=512, learning_rate=3e-3)


@click.command(help=__doc__)
@click.option("--mnist", type=runner.EXISTING_DIRECTORY, required=True, help="Directory of MNIST's four idx files.")
@runner.add_options
def main(mnist: Path, **options: Any) -> None:
    runner.run_experiment(lambda _: ColoredMNIST(mnist), _BUDGET, options)


if __name__ == "__main__":
    main()

"""What `profiles` returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from anndata import AnnData

from opscorrect.genes.profiles import HIT_LEVEL
from opscorrect.hits.calibration import UNCHECKED
from opscorrect.outputs import Manifest

HIT_COLUMNS = (
    "n_cells", "n_guides", "effect", "p_value", "q_value", "one_guide", "guide_effects", "moved", "channels", "null",
    "penetrance",
)  # fmt: skip
GUIDE_COLUMNS = ("n_cells", "effect", "p_value", "is_outlier", "disagreement")
CALIBRATION_COLUMNS = ["decoy", "n_cells", "n_guides", "p_value"]
_SHOWN_HIT_COUNT = 10


@dataclass(frozen=True, repr=False)
class Profiles:
    """The profiles of genes and guides, and the results of the tests.

    Attributes
    ----------
    genes
        One profile for each gene, controls included. `obs` has the columns of `hits`.
    guides
        One profile for each guide or, in an arrayed screen, each well.
    calibration
        The p-value of each decoy gene.
    responders
        A score and a probability of responding for each cell of a hit.
    pycytominer
        One profile for each guide in each well, with `Metadata_` columns.
    proportions
        With `by`, the test of each gene's fraction of cells in each class.
    interactions
        With `interaction`, the test of each gene's difference between a level and the reference level.
    embeddings_path
        The file that the cells were read from, if there is one.
    """

    genes: AnnData
    guides: AnnData
    calibration: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=CALIBRATION_COLUMNS))
    responders: pd.DataFrame | None = None
    pycytominer: pd.DataFrame | None = None
    proportions: pd.DataFrame | None = None
    interactions: pd.DataFrame | None = None
    embeddings_path: Path | None = None

    @property
    def hits(self) -> pd.DataFrame:
        """A row for each gene that is not a control, in order of p-value."""
        obs = self.genes.obs
        hits = obs[~obs["is_control"]].filter(["gene", *self._class_columns, *HIT_COLUMNS])
        return hits.sort_values(["p_value", "effect"], ascending=[True, False]).reset_index(drop=True)

    @property
    def guide_table(self) -> pd.DataFrame:
        """A row for each guide, with its effect, its p-value and its disagreement with its gene's other guides."""
        return self.guides.obs.filter(["gene", "guide", *self._class_columns, *GUIDE_COLUMNS]).reset_index(drop=True)

    @property
    def by(self) -> str | None:
        """The column whose classes were analyzed separately."""
        return self._manifest["by"]

    @property
    def notes(self) -> list[str]:
        """What was compared with what, and any reason for missing values."""
        return list(self._manifest["notes"])

    @property
    def calibration_status(self) -> str:
        """The result of the check with decoys: "passed", "failed" or "unchecked"."""
        return str(self._manifest.get("calibration_status", UNCHECKED))

    @property
    def calibration_message(self) -> str:
        """The result of the check with decoys, as a sentence."""
        return str(self._manifest.get("calibration_message", "These p-values were not checked with decoys."))

    @property
    def _class_columns(self) -> list[str]:
        return [self.by] if self.by else []

    @property
    def _manifest(self) -> Manifest:
        return dict(json.loads(self.genes.uns["opscorrect"]))

    def __repr__(self) -> str:
        hits = self.hits
        significant = hits[hits["q_value"] < HIT_LEVEL]
        lines = [f"{len(significant):,} of {len(hits):,} have q < {HIT_LEVEL}."]
        if len(significant):
            shown = significant.drop(columns=["guide_effects", "moved", "null"]).head(_SHOWN_HIT_COUNT)
            lines.append(shown.to_string(index=False, float_format="{:.2g}".format))
        for name, table in (("class proportions", self.proportions), ("interactions", self.interactions)):
            if table is not None:
                lines.append(f"{(table['q_value'] < HIT_LEVEL).sum():,} of {len(table):,} {name} have q < {HIT_LEVEL}.")
        return "\n".join([*lines, *self.notes])

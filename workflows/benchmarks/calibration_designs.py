"""Feature tables with known effects, in experimental designs drawn at random. Nothing here imports opscorrect."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

ACTIVE_SHARE = 0.25
PATHWAY_COUNT = 6
WELLS_PER_PLATE = 3
MITOTIC_FRACTION = 0.05
RAISED_MITOTIC_FRACTION = 0.3


@dataclass(frozen=True)
class Design:
    """One point of the grid. In an arrayed design a well has the role of a guide, and the plate is the batch."""

    seed: int
    library_count: int = 1
    guides_per_gene: int = 4
    control_guide_count: int = 60
    abundance_std: float = 0.0
    """Of the logarithm of the number of cells, among genes and again among a gene's guides."""
    feature_count: int = 100
    has_heavy_tails: bool = False
    has_condition: bool = False
    has_late_plate: bool = False
    is_arrayed: bool = False
    effect_size: float = 0.0
    gene_count: int = 120
    cells_per_guide: int = 24

    @classmethod
    def draw(cls, seed: int, max_feature_count: int = 1000) -> "Design":
        """Draw each factor independently."""
        rng = np.random.default_rng([seed, 0])
        design = cls(
            seed=seed,
            library_count=int(rng.choice([1, 1, 2, 3, 5, 8])),
            guides_per_gene=int(rng.integers(1, 7)),
            control_guide_count=int(rng.choice([10, 40, 100, 500])),
            abundance_std=float(rng.choice([0, 0.7])),
            feature_count=min(max_feature_count, int(rng.choice([20, 100, 250, 1000]))),
            has_heavy_tails=bool(rng.random() < 0.5),
            has_condition=bool(rng.random() < 0.3),
            has_late_plate=bool(rng.random() < 0.3),
            is_arrayed=bool(rng.random() < 0.25),
            effect_size=float(rng.choice([0, 1.5])),
        )
        if not design.is_arrayed:
            return design
        return replace(
            design,
            control_guide_count=max(design.control_guide_count, 10 * design.library_count),
            has_condition=False,
            has_late_plate=design.has_late_plate and design.library_count > 1,
        )


def _draw_labels(design: Design, rng: np.random.Generator) -> pd.DataFrame:
    """Draw each cell's gene (-1 for a control), guide, library and batch."""
    guide_gene = np.r_[
        np.repeat(np.arange(design.gene_count), design.guides_per_gene), np.full(design.control_guide_count, -1)
    ]
    gene_abundance = np.append(rng.normal(size=design.gene_count), 0)[guide_gene]
    abundance = np.exp(
        design.abundance_std * (gene_abundance + rng.normal(size=len(guide_gene)) - design.abundance_std)
    )
    if not design.is_arrayed and design.control_guide_count < 50:
        abundance[guide_gene < 0] *= design.library_count  # So that every well has enough controls to train.
    guide = np.repeat(np.arange(len(guide_gene)), 1 + rng.poisson((design.cells_per_guide - 1) * abundance))
    gene = guide_gene[guide]
    condition_count = 1 + design.has_condition
    if design.is_arrayed:
        # Every plate has controls, and the wells of a gene are spread over the plates of its library.
        library = np.where(gene < 0, guide, gene) % design.library_count
        replicate = np.where(gene < 0, guide // design.library_count, guide) % 2
        batch = 2 * library + replicate
        return pd.DataFrame({"gene": gene, "guide": guide, "library": library, "batch": batch, "condition": 0})
    library = np.where(gene < 0, rng.integers(design.library_count, size=len(gene)), gene % design.library_count)
    condition = rng.integers(condition_count, size=len(gene))
    batch = (library * condition_count + condition) * WELLS_PER_PLATE + rng.integers(WELLS_PER_PLATE, size=len(gene))
    labels = pd.DataFrame({"gene": gene, "guide": guide, "library": library, "batch": batch, "condition": condition})
    is_depleted = (gene % 7 == 0) & (condition == 1) & (rng.random(len(gene)) < 0.75)
    return labels[~is_depleted].reset_index(drop=True)


def draw_table(design: Design) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table of cells, and for each gene whether it `is_active`, `interacts` or `raises_mitosis`.

    Features are correlated. Each batch has its own offset and gains, each library its own correlations, and each guide
    its own effect. Active genes move along one of a few pathways and along a direction of their own.
    """
    rng = np.random.default_rng([design.seed, 1])
    labels = _draw_labels(design, rng)
    gene, guide, library, batch, condition = (labels[name].to_numpy() for name in labels)
    width = design.feature_count

    def draw_directions(count: int) -> np.ndarray:
        directions = rng.normal(size=(count, width))
        return directions / np.linalg.norm(directions, axis=1, keepdims=True)

    # The effects have their own generator, so that designs with one seed differ only in their layout.
    rng = np.random.default_rng([design.seed, 2])
    active_share = ACTIVE_SHARE if design.effect_size else 0
    is_active, raises_mitosis = rng.random((2, design.gene_count)) < active_share
    interacts = is_active & (rng.random(design.gene_count) < 0.5) & design.has_condition
    raises_mitosis &= rng.random(design.gene_count) < 0.5
    effects = 0.9 * draw_directions(PATHWAY_COUNT)[rng.integers(PATHWAY_COUNT, size=design.gene_count)]
    effects += np.sqrt(1 - 0.9**2) * draw_directions(design.gene_count)
    effects *= (design.effect_size * is_active * rng.uniform(0.5, 1.5, design.gene_count))[:, None]
    effects = np.vstack([effects, np.zeros(width)]).astype(np.float32)

    values = rng.standard_normal((len(gene), width), np.float32)
    if design.has_heavy_tails:
        values *= np.sqrt(2 / rng.chisquare(4, (len(gene), 1)))
    strength = rng.uniform(0.7, 1.3, guide.max() + 1)[guide]
    values += (
        effects[gene] * np.where(np.append(interacts, False)[gene] & (condition == 1), -strength, strength)[:, None]
    )
    guide_std = 0.2 if design.is_arrayed else 0.05
    values += guide_std * rng.standard_normal((guide.max() + 1, width), np.float32)[guide]
    factors = rng.normal(size=(len(gene), 5)).astype(np.float32)
    loadings = 0.4 * rng.normal(size=(5, width))
    for code in range(design.library_count):
        values[library == code] += factors[library == code] @ (loadings + 0.1 * rng.normal(size=loadings.shape))
    values += condition[:, None] * rng.standard_normal(width, np.float32)
    values *= rng.lognormal(0, 0.15, (batch.max() + 1, width)).astype(np.float32)[batch]
    values += rng.standard_normal((batch.max() + 1, width), np.float32)[batch]

    names = np.array([f"G{number:03d}" for number in range(design.gene_count)] + ["nontargeting"])
    mitotic_fractions = np.where(np.append(raises_mitosis, False), RAISED_MITOTIC_FRACTION, MITOTIC_FRACTION)
    table = pd.DataFrame(
        {
            "gene": names[gene],
            "stage": np.where(rng.random(len(gene)) < mitotic_fractions[gene], "mitotic", "interphase"),
        }
    )
    if design.is_arrayed:
        table = table.assign(plate=np.char.add("P", batch.astype(str)), well=np.char.add("W", guide.astype(str)))
    else:
        table["guide"] = np.char.add("sg", guide.astype(str))
        table["plate"] = np.char.add("P", (batch // WELLS_PER_PLATE).astype(str))
        table["well"] = np.char.add("A", (1 + batch % WELLS_PER_PLATE).astype(str))
        if design.has_condition:
            table["treatment"] = np.where(condition == 1, "drug", "DMSO")
    # The late plates hold the last library or, where there is only one, a third of its wells.
    is_late = library == design.library_count - 1 if design.library_count > 1 else (batch % WELLS_PER_PLATE == 2)
    table["is_late"] = is_late & design.has_late_plate
    truth = pd.DataFrame({"is_active": is_active, "interacts": interacts, "raises_mitosis": raises_mitosis}, names[:-1])
    features = pd.DataFrame(values).add_prefix("feature")
    return pd.concat([table, features], axis=1), truth

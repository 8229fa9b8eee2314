import numpy as np
import pandas as pd
import pytest
import zarr
from ome_zarr_models import open_ome_zarr
from scipy import ndimage
from skimage.measure import regionprops_table

import opscorrect as oc
from opscorrect.simulation import Simulation
from opscorrect.simulation.optics import acquire_image, draw_tiles, draw_wells
from opscorrect.simulation.structures import add_structures, draw_templates
from opscorrect.simulation.truth import FACTORS, STRUCTURES, TRAITS, CellSampler, draw_library

TINY = {"cells": 400, "genes": 6, "wells": 2}


@pytest.mark.parametrize(("format_name", "version"), [("zarr", "v05"), ("zarr2", "v04")])
def test_simulate_writes_valid_ome_zarr(format_name, version):
    oc.simulate("screen", format=format_name, **TINY)
    for path, expected in (("", "HCS"), ("A/2/0", "Image"), ("A/2/0/labels/cells", "ImageLabel")):
        model = type(open_ome_zarr(zarr.open_group("screen/plates.zarr", path=path, mode="r")))
        assert (model.__name__, model.__module__.split(".")[1]) == (expected, version)


def test_cell_table_matches_the_masks(screen):
    cells = pd.read_parquet(screen / "cells.parquet")
    image = zarr.open_array(screen / "plates.zarr/A/2/1/0", mode="r")
    mask = zarr.open_array(screen / "plates.zarr/A/2/1/labels/cells/0", mode="r")[0]
    regions = pd.DataFrame(regionprops_table(mask, properties=("label", "centroid", "area")))
    np.testing.assert_allclose(cells.query("well == 'A2' and tile == 1")[["label", "y", "x", "area"]], regions)
    assert (len(cells), image.shape, image.dtype) == (3000, (4, 512, 512), np.uint16)
    assert 0.05 < cells.gene.isna().mean() < 0.12
    assert cells.query("gene == 'nontargeting'").guide.nunique() >= 10


def test_every_format_gives_the_same_crops():
    expected, *others = (
        oc.ingest(plates=oc.simulate(name, format=name, plates=2, **TINY) / images, out=f"{name}-crops")
        for name, images in (("zarr", "plates.zarr"), ("zarr2", "plates.zarr"), ("tiff", "tiles"))
    )
    for crops in others:
        np.testing.assert_array_equal(crops.pixels, expected.pixels)
        pd.testing.assert_frame_equal(crops.cells, expected.cells)
        assert crops.channels == expected.channels
    assert expected.cells.plate.nunique() == 2


def test_full_confounding_shares_only_the_controls_between_wells():
    cells = pd.read_parquet(oc.simulate("screen", confounding=1, **TINY) / "cells.parquet")
    well_counts = cells.groupby("gene").well.nunique()
    assert list(well_counts.index[well_counts > 1]) == ["nontargeting"]


def test_optional_effects_write_their_columns_and_annotations():
    screen = oc.simulate("screen", cells=400, genes=80, wells=2, arm_effect=1, class_effect=2, drug_effect=1)
    genes = pd.read_parquet(screen / "truth/genes.parquet")
    gene_table = pd.read_csv(screen / "gene_table.tsv", sep="\t")
    assert list(gene_table.location.str.extract(r"(\w+?[pq])")[0]) == list(genes.chromosome_arm)
    unexpressed = genes.set_index("gene").loc[(screen / "unexpressed_genes.txt").read_text().split()]
    assert len(unexpressed) > 3
    assert not unexpressed[["active", "changes_class"]].any(axis=None)
    cells = pd.read_parquet(screen / "cells.parquet")
    assert set(cells.phase) == {"interphase", "mitotic"}
    assert set(cells.treatment) == {"drug", "vehicle"}


@pytest.mark.parametrize("option", ["--structure-share", "--vignetting", "--min-penetrance"])
def test_simulate_rejects_a_fraction_above_one(run_failing_command, option):
    assert f"{option} must be from 0 to " in run_failing_command("simulate", "--out", "screen", option, 1.5)


def draw_sample(cell_count, treated=False, **options):
    settings = Simulation(**options)
    library = draw_library(settings, np.random.default_rng(0))
    rng = np.random.default_rng(1)
    sample = CellSampler(settings, library).draw_cells(cell_count, rng, half=0, treated=treated, trait_shift=0)
    return library, sample, library.guides.gene.to_numpy(object)[sample.guide_indices]


@pytest.mark.parametrize("columns", [TRAITS, STRUCTURES])
def test_complex_members_have_similar_effects(columns):
    genes = draw_sample(1, genes=300)[0].genes
    assert 0.1 < 1 - genes.active.mean() < 0.35
    genes = genes[genes.active & (genes.complex >= 0)]
    shares_complex = genes.complex.to_numpy()[:, None] == genes.complex.to_numpy()
    similarity = np.corrcoef(genes[list(columns)])
    assert similarity[shares_complex & ~np.eye(len(genes), dtype=bool)].mean() > 0.7
    assert abs(similarity[~shares_complex].mean()) < 0.05


@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_structure_share_sets_the_squared_shift_of_the_drawn_cells(share):
    library, sample, _ = draw_sample(100_000, genes=10, guides=1, gene_effect=0.3, guide_quirk=0, structure_share=share)
    expected = library.guides[list(FACTORS)].to_numpy()
    assert np.sum(expected[:, len(TRAITS) :] ** 2) / np.sum(expected**2) == pytest.approx(share, abs=0.05)
    means = pd.DataFrame(sample.factor_values).groupby(sample.guide_indices).mean().to_numpy()
    assert np.sum(means * expected) / np.sum(expected**2) == pytest.approx(1, abs=0.25)


def test_only_responding_cells_are_shifted_at_the_recorded_fraction():
    library, sample, cell_genes = draw_sample(50_000, genes=10, gene_effect=5, min_penetrance=0.1)
    fractions = pd.Series(sample.responds).groupby(cell_genes).mean()
    np.testing.assert_allclose(fractions[library.genes.gene], library.genes.responding_fraction, atol=0.04)
    assert sample.traits[~sample.responds].std() == pytest.approx(1, abs=0.02)
    assert sample.traits[sample.responds].std() > 1.1


def test_class_effect_raises_the_mitotic_fraction_of_the_recorded_genes():
    library, sample, cell_genes = draw_sample(50_000, genes=30, class_effect=3)
    fractions = pd.Series(sample.is_mitotic).groupby(cell_genes).mean()[library.genes.gene]
    assert list(fractions > 0.12) == list(library.genes.changes_class)


def test_reversal_negates_the_effect_of_the_recorded_genes_under_the_drug():
    options = {"genes": 40, "gene_effect": 3, "drug_effect": 1, "reversal_share": 1}
    effects = []
    for treated in (False, True):
        library, sample, cell_genes = draw_sample(40_000, treated, **options)
        means = pd.DataFrame(sample.traits).groupby(cell_genes).mean()
        effects.append(means - means.loc["nontargeting"])
    truth = library.drug.set_index("gene").join(library.genes.set_index("gene").active, how="inner")
    correlations = effects[0].corrwith(effects[1], axis=1)[truth.index]
    assert correlations[truth.reverses].max() < -0.9
    assert correlations[truth.active & ~truth.interacts].min() > 0.9


def test_arm_effect_makes_inactive_genes_of_one_arm_similar():
    library = draw_sample(1, genes=200, gene_effect=0, arm_effect=1)[0]
    similarity = np.corrcoef(library.guides.groupby("gene")[list(TRAITS)].mean().loc[library.genes.gene])
    arms = library.genes.chromosome_arm.to_numpy(object)
    assert similarity[arms[:, None] == arms].mean() > 0.9
    assert abs(similarity[arms[:, None] != arms].mean()) < 0.1


def test_structures_are_added_only_around_their_cell():
    rng = np.random.default_rng(0)
    templates = draw_templates(1, rng)
    mask = np.zeros((40, 40), int)
    mask[15:25, 15:25] = 1
    fluorescence = np.zeros((4, 40, 40), np.float32)
    counts = 50 * np.eye(1, len(STRUCTURES), 7, int)
    geometry = {"centers": np.array([[20, 20]]), "radii": np.array([15.0])}
    add_structures(fluorescence, mask, structure_counts=counts, templates=templates, rng=rng, **geometry)
    np.testing.assert_allclose(fluorescence.sum((1, 2)), 50 * templates[:, 7].sum((2, 3)).mean(1), rtol=0.03)
    assert np.count_nonzero(fluorescence.any((1, 2))) == 3
    assert not fluorescence[:, ~ndimage.maximum_filter(mask > 0, 9)].any()


def acquire_flat_image(intensities, **options):
    settings = Simulation(**options)
    rng = np.random.default_rng(0)
    tile = draw_tiles(settings, draw_wells(settings, rng), rng)[0]
    fluorescence = np.tile(np.float32(intensities)[:, None, None], (1, 201, 201))
    return tile, acquire_image(fluorescence, tile, settings, rng).astype(float)


def test_acquired_intensity_follows_the_recorded_optics():
    intensities = np.array([8000, 0, 500, 0])
    tile, image = acquire_flat_image(intensities, cells=1200, vignetting=0)
    well = tile.well
    signal = 2000 * ((intensities + well.bleed_through @ intensities) / 2000) ** well.gamma
    center = image[:, 85:116, 85:116]
    np.testing.assert_allclose(center.mean((1, 2)), tile.lamp * (well.gain * signal + well.background), rtol=0.01)
    noise = np.diff(center).std((1, 2)) / np.sqrt(2)
    np.testing.assert_allclose(noise, well.noise * np.sqrt(2 * center.mean((1, 2)) + 200), rtol=0.1)


def test_vignetting_darkens_the_corners_by_the_requested_fraction():
    _, image = acquire_flat_image([5000] * 4, well_effect=0, vignetting=0.4)
    assert image[:, ::200, ::200].mean() / image[:, 99:102, 99:102].mean() == pytest.approx(0.6, abs=0.02)


@pytest.mark.parametrize(("name", "expected"), [("blur", 0.2), ("gamma", 0.07), ("noise", 0.225)])
def test_optics_differ_between_wells_unless_disabled(name, expected):
    for strength in (0, 1):
        wells = draw_wells(Simulation(wells=384, optics_effect=strength), np.random.default_rng(0))
        deviations = np.log([getattr(well, name) for well in wells]).std(0)
        np.testing.assert_allclose(deviations, strength * expected, rtol=0.15, atol=1e-9)

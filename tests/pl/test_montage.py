import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import opscorrect as oc
from opscorrect.genes.cell_samples import CropStore
from opscorrect.outputs import read_manifest


@pytest.fixture(scope="module")
def adata(embeddings):
    return anndata.read_h5ad(embeddings)


def identify_cells(ax, crops, count):
    """Find the row of `crops` that each tile shows in its second channel."""
    image = ax.images[0].get_array()
    step = crops.size + 1
    lefts = [*range(0, count * step, step), *range(image.shape[1] - count * step, image.shape[1], step)]
    candidates = pd.DataFrame(np.asarray(crops.pixels[:, 1], float).reshape(len(crops.cells), -1).T)
    tiles = [pd.Series(image[step : step + crops.size, left : left + crops.size].ravel()) for left in lefts]
    return crops.cells.iloc[[np.argmax(candidates.corrwith(tile)) for tile in tiles]]


def test_montage_from_a_moved_cache_shows_the_gene_and_controls_of_its_wells(adata, run):
    shutil.copytree(run.path.parent / "crops", "moved")
    ax = oc.pl.montage(adata, "GENE0003", 3, crops="moved", ax=Figure().subplots())
    cells = identify_cells(ax, oc.open_crops("moved"), 3)
    assert list(cells["gene"]) == ["GENE0003"] * 3 + ["nontargeting"] * 3
    assert list(cells["well"][:3]) == list(cells["well"][3:])


def test_montage_with_responders_shows_only_probable_responders(adata, run):
    obs = adata.obs[(adata.obs["gene"] == "GENE0003") & (adata.obs["qc_reason"] == "")]
    responders = pd.DataFrame({"cell_id": obs.index, "probability": np.where(np.arange(len(obs)) == 7, 0.9, 0.1)})
    ax = oc.pl.montage(adata, "GENE0003", responders=responders, ax=Figure().subplots())
    cell = identify_cells(ax, oc.open_crops(run.path.parent / "crops"), 1).iloc[0]
    assert list(cell[["well", "y", "x"]]) == list(obs.iloc[7][["well", "y", "x"]])
    assert ax.get_xticklabels()[0].get_text() == "GENE0003 responders"
    with pytest.raises(oc.UndefinedScore, match="No cell of nontargeting is a responder"):
        oc.pl.montage(adata, "nontargeting", responders=True)


def test_scale_bar_is_in_micrometers_if_ingest_had_a_pixel_size(screen):
    crops = oc.ingest(plates=screen / "plates.zarr", crop=48, size=16, pixel_size=0.5, out="crops")
    manifest = {"crops": {"key": read_manifest(crops.path, "crops", "")["key"], "paths": ["crops"]}}
    assert CropStore.from_embeddings(manifest, None, None).scale_bar == (pytest.approx(10 / 24), "10 µm")


def test_montage_names_an_unknown_gene_and_a_missing_cache(adata):
    with pytest.raises(oc.InputError, match="has the gene TP53"):
        oc.pl.montage(adata, "TP53")
    with pytest.raises(oc.InputError, match="If they moved"):
        oc.pl.montage(adata, "GENE0003", crops=".")

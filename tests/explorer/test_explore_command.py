import base64
import io
import json
import re
import shutil
from pathlib import Path

import anndata
import numpy as np
import pytest
from gene_screens import simulate_gene_profiles, simulate_module_cells
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import opscorrect as oc
from opscorrect.explorer.sheets import SheetEncoder

MARKUP_NAME = "</script><b>x"


@pytest.fixture(scope="module")
def profiles(embeddings, tmp_path_factory):
    """The profiles of the simulated screen, with one gene renamed to markup and a column of classes."""
    directory = tmp_path_factory.mktemp("explore")
    adata = anndata.read_h5ad(embeddings)
    adata.obs["gene"] = adata.obs["gene"].cat.rename_categories({"GENE0003": MARKUP_NAME})
    adata.obs["side"] = np.where(adata.obs["x"] < adata.obs["x"].median(), "left", "right")
    adata.write_h5ad(directory / "cells.h5ad")
    oc.profiles(directory / "cells.h5ad", out=directory / "profiles")
    return directory / "profiles"


@pytest.fixture
def page():
    """A browser page. The test fails if it logs an error or requests anything but the file and inline data."""
    executable = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page()
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on(
            "request", lambda request: re.match(r"data:|file:.*\.html$", request.url) or problems.append(request.url)
        )
        yield page
    assert problems == []


def read_page_data(path="explore.html"):
    texts = re.findall(r'type="application/json">(.*?)</script>', Path(path).read_text("utf-8"))
    return [json.loads(text) for text in texts]


def decode_crop(images, index):
    """Decode the first channel of a crop to the units of the images."""
    sheet_index, column = divmod(index, images["sheet_cell_count"])
    sheet = np.array(Image.open(io.BytesIO(base64.b64decode(images["sheets"][sheet_index].partition(",")[2]))))
    tile = sheet[: images["crop_size"], column * images["tile_size"] :][:, : images["crop_size"]]
    return images["low"][0] + (images["high"][0] - images["low"][0]) * (tile / 255) ** 2


def test_explore_with_classes_shows_cells_of_the_gene_and_controls_of_their_wells_and_class(profiles, run):
    cells_path = profiles.parent / "cells.h5ad"
    content, images = read_page_data(oc.explore(oc.profiles(cells_path, by="side")))
    obs = anndata.read_h5ad(cells_path).obs
    pixels = np.load(run.path.parent / "crops/pixels.npy")[obs["crop_row"], 0].astype(np.float32)
    row = list(zip(content["columns"]["gene"], content["columns"]["class"], strict=True)).index((MARKUP_NAME, "right"))
    cell_indices, control_indices, match_levels = images["random"][row]
    errors = np.array(
        [np.abs(pixels - decode_crop(images, index)).mean((1, 2)) for index in cell_indices + control_indices]
    )
    shown = obs.iloc[errors.argmin(axis=1)]
    assert errors.min(axis=1).max() < 0.02 * pixels.mean()
    assert shown.index.is_unique
    assert list(shown["gene"]) == [MARKUP_NAME] * 12 + ["nontargeting"] * 12
    assert set(shown["side"]) == {"right"}
    assert list(shown["well"][:12]) == list(shown["well"][12:])
    assert {images["level_names"][level] for level in match_levels} == {"the same wells"}
    assert {content["columns"]["class"][neighbor] for neighbor, _ in content["columns"]["neighbors"][row]} == {"right"}


def test_explore_over_the_size_limit_keeps_the_images_of_the_lowest_p_values(profiles, monkeypatch):
    monkeypatch.setattr("opscorrect.explorer.page.MAX_PAGE_BYTES", 80_000)
    content, images = read_page_data(oc.explore(profiles))
    assert Path("explore.html").stat().st_size <= 80_000
    p_values = np.array(content["columns"]["p_value"])
    has_images = np.array([gallery is not None for gallery in images["random"]])
    assert p_values[has_images].max() <= p_values[~has_images].min()


def test_sheet_encoder_bins_and_pads_crops_whose_side_is_odd():
    pixels = np.random.default_rng(0).gamma(4, 100, (3, 2, 101, 101))
    encoder = SheetEncoder.from_sample(pixels, np.arange(3), 0).with_format(None, is_binned=True)
    images = encoder.describe_sheets() | {"sheets": [encoder.encode_sheet(np.arange(3))]}
    expected = pixels[2, 0, :100, :100].reshape(25, 4, 25, 4).mean(axis=(1, 3))
    np.testing.assert_allclose(decode_crop(images, 2), expected, rtol=0.02)


def test_explore_command_reuses_its_page_and_protects_other_files(profiles, run_command, run_failing_command):
    run_command("explore", profiles)
    assert str(profiles.parent) not in Path("explore.html").read_text("utf-8")
    assert "already up to date" in run_command("explore", profiles)
    assert "--force" in run_failing_command("explore", profiles, "--seed", 1)
    assert "cells.h5ad" in run_failing_command("explore", profiles, "--out", profiles.parent / "cells.h5ad", "--force")
    assert "If they moved" in run_failing_command("explore", profiles, "--crops", ".")


def test_explore_refuses_clusters_of_other_profiles():
    clusters = oc.cluster(simulate_gene_profiles(3, 4), resolution=1)
    with pytest.raises(oc.InputError, match="--clusters has G09"):
        oc.explore(simulate_gene_profiles(3, 3), clusters=clusters)


@pytest.mark.slow
def test_browser_searches_chooses_a_gene_and_switches_channel(profiles, page):
    page.goto(oc.explore(profiles).absolute().as_uri())
    page.get_by_role("searchbox").fill("</SCRIPT")
    expect(page.locator("#gene-table tbody tr")).to_have_count(1)
    page.get_by_role("searchbox").press("Enter")
    expect(page.locator("#gene-name")).to_have_text(MARKUP_NAME)
    expect(page.locator("#gene-caption")).to_have_text(f"{MARKUP_NAME}: random cells")
    expect(page.locator("b")).to_have_count(0)
    expect(page.locator("#control-cells canvas")).to_have_count(12)
    expect(page.locator(".scale-bar").first).to_have_text(re.compile(r"\d+ (µm|px)"))

    first_channel = page.locator("#gene-cells canvas").first.evaluate("canvas => canvas.toDataURL()")
    page.get_by_role("button", name="tubulin").press("Space")
    expect(page.locator("#image-note")).to_contain_text("scale: tubulin")
    assert page.locator("#gene-cells canvas").first.evaluate("canvas => canvas.toDataURL()") != first_channel

    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="Effect").click()
    page.get_by_role("searchbox").press("ArrowDown")
    page.keyboard.press("ArrowDown")
    hits = oc.profiles(profiles.parent / "cells.h5ad").hits.query("q_value < 0.05")
    second_gene = hits.nlargest(2, "effect")["gene"].iloc[1]
    expect(page.locator("#gene-name")).to_have_text(second_gene)
    page.get_by_label("Responders only").check()
    expect(page.locator("#gene-caption")).to_contain_text("responders")
    page.locator("#neighbors button").first.click()
    expect(page.locator("#gene-name")).to_have_text(
        oc.tl.nearest_genes(anndata.read_h5ad(profiles / "genes.h5ad"), second_gene)["gene"][0]
    )

    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


@pytest.mark.slow
@pytest.mark.parametrize("source", ["classes", "no hits", "no q-values", "another tool"])
def test_browser_shows_tables_without_images(page, source):
    if source == "another tool":
        profiles = simulate_gene_profiles(4, 10)
    else:
        cells = simulate_module_cells(hit_count=0 if source == "no hits" else 24)
        profiles = oc.profiles(cells, by="phase" if source == "classes" else None)
    if source == "no q-values":
        profiles.genes.obs["q_value"] = np.nan
    page.goto(oc.explore(profiles).absolute().as_uri())
    page.get_by_role("searchbox").fill("g03")
    page.locator("#gene-table").get_by_role("button", name="G03").click()
    expect(page.locator("#neighbors li")).to_have_count(10)
    expect(page.locator("#cells-section")).to_be_hidden()
    expect(page.locator("#warning")).to_be_visible(visible=source == "no q-values")
    if source == "classes":
        page.get_by_role("combobox").select_option("mitotic")
        expect(page.locator("#badges")).to_contain_text("mitotic")
    expect(page.locator("#gene-name")).to_have_text("G03")
    chosen_genes = set()
    for key in ("ArrowLeft", "ArrowRight"):
        page.locator("#map").press(key)
        chosen_genes.add(page.locator("#gene-name").inner_text())
    assert chosen_genes != {"G03"}

import html
import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import anndata
import pandas as pd
import pytest
from tables import as_anndata, make_feature_table

import opscorrect as oc

SPECIAL_NAMES = ["<b>x</b>", "=1+1", "$\\frac{$", '"><img src=x onerror=alert(1)>', "_under", "@SUM(A1)"]
FIGURE_COUNT = 24


@pytest.fixture(scope="module")
def outputs(embeddings, screen, tmp_path_factory):
    """A report and profiles in which the largest hits, a complex, the wells and a channel have special characters."""
    directory = tmp_path_factory.mktemp("special_names")
    adata = anndata.read_h5ad(embeddings)
    names = dict(zip(oc.profiles(adata).hits.nlargest(6, "effect").gene, SPECIAL_NAMES, strict=True))
    adata.obs["gene"] = adata.obs.gene.cat.rename_categories(names)
    adata.obs["guide"] = adata.obs.guide.cat.rename_categories(lambda name: f"-{name}")
    for column in ("env", "well"):
        adata.obs[column] = adata.obs[column].cat.rename_categories(SPECIAL_NAMES[:4])
    adata.uns["opscorrect"] = adata.uns["opscorrect"].replace("DNA", "=<b>$DNA_{$")
    complexes = pd.read_csv(screen / "complexes.tsv", sep="\t").assign(complex_name="<b>$x^$</b>")
    members = complexes.subunits_gene_name.str.split(";").map(lambda genes: ";".join(names.get(g, g) for g in genes))
    complexes.assign(subunits_gene_name=members).to_csv(directory / "complexes.csv")
    oc.evaluate(adata, corum=directory / "complexes.csv", rep=["X_zc", "X_raw"], out=directory / "report")
    oc.profiles(adata, out=directory / "profiles")
    return directory


def read_page_text(directory):
    return html.unescape(re.sub(r"<[^>]*>", " ", Path(directory, "report.html").read_text("utf-8")))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_page_loads_offline_at_any_width_and_keeps_names_as_text(outputs):
    from playwright.sync_api import sync_playwright

    flags = [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    address = (outputs / "report/report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        for width in (1280, 375):
            page = browser.new_page(viewport={"width": width, "height": 700}, offline=True)
            events = []
            for kind in ("console", "pageerror", "request", "dialog"):
                page.on(kind, lambda event, events=events: events.append(getattr(event, "url", event)))
            page.goto(address)
            assert [event for event in events if not str(event).startswith("data:")] == [address]
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict h2").bounding_box()["y"] < 100
            assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [850] * FIGURE_COUNT
            genes = page.locator("#hits tr > th:first-child").all_inner_texts()
            assert set(SPECIAL_NAMES) <= {gene.removesuffix(" one guide") for gene in genes}
            assert page.locator("table b, dl b, figure b, #methods b, script").count() == 0


def test_page_escapes_names(outputs):
    page = (outputs / "report/report.html").read_text("utf-8")
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert not re.search("<b>[x$]|<img src=x", page)


def test_tables_contain_no_spreadsheet_formula(outputs):
    for name, separator in (("hits.csv", ","), ("aggregated.tsv", "\t")):
        text = pd.read_csv(outputs / "profiles" / name, sep=separator).select_dtypes(exclude=["number", "bool"])
        assert {"'=1+1", "<b>x</b>", "'@SUM(A1)"} <= set(text.iloc[:, 0])
        assert not text.stack().dropna().astype(str).str.match(r"[=+\-@]").any()


def test_every_figure_links_to_vector_files_with_editable_text(outputs):
    report = outputs / "report"
    links = re.findall(r'href="(figures/[^"]*)"', (report / "report.html").read_text("utf-8"))
    assert sorted(links) == sorted(path.relative_to(report).as_posix() for path in report.glob("figures/*"))
    assert len(links) == 2 * FIGURE_COUNT
    texts = ElementTree.parse(report / "figures/umap_batch_after.svg").findall(".//{*}text")
    assert set(SPECIAL_NAMES[:3]) <= {element.text for element in texts}
    pdf = (report / "figures/calibration.pdf").read_bytes()
    assert b"/CIDFontType2" in pdf
    assert b"/Type3" not in pdf


def test_methods_state_run_settings_and_list_each_citation(outputs, run):
    paragraph, *references = (outputs / "report/methods.txt").read_text("utf-8").strip().split("\n\n")
    for expected in (
        f"opscorrect {oc.__version__}",
        f"alpha = {run.alpha['alpha']:g}",
        "complexes.csv",
        "well as the batch",
    ):
        assert expected in paragraph
    cited_authors = re.findall(r"\(([A-Z]\w+) (?:et al\.|and \w+) \d{4}\)", paragraph)
    assert sorted(cited_authors) == [reference.split()[0] for reference in references]
    assert "Makino" in cited_authors


def test_command_reports_missing_labels_and_reuses_its_output(run_command, run_failing_command):
    as_anndata(make_feature_table(8).drop(columns=["well", "guide"])).write_h5ad("embeddings.h5ad")
    output = run_command("evaluate")
    assert '<section id="verdict" class="unsure">' in Path("report/report.html").read_text("utf-8")
    assert "The cells have no well or plate" in read_page_text("report")
    assert json.loads(Path("report/metrics.json").read_text())["X"]["knn_mixing"] is None
    assert "Makino" not in Path("report/methods.txt").read_text("utf-8")
    summary = Path("report/scores.txt").read_text("utf-8")
    repeated_output = run_command("evaluate")
    assert "already up to date" in repeated_output
    assert summary in output
    assert summary in repeated_output
    assert "--force" in run_failing_command("evaluate", "--seed", 1)

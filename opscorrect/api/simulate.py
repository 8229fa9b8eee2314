"""The `simulate` function."""

from dataclasses import asdict
from pathlib import Path

from opscorrect.api.config import accept_config
from opscorrect.outputs import MANIFEST, DirectoryOutput, compute_fingerprint, write_json
from opscorrect.paths import PathInput
from opscorrect.progress import log
from opscorrect.simulation import Simulation, get_image_entry, list_entries, write_screen


@accept_config("simulate")
def simulate(
    out: PathInput,
    *,
    cells: int = Simulation.cells,
    genes: int = Simulation.genes,
    guides: int = Simulation.guides,
    plates: int = Simulation.plates,
    wells: int = Simulation.wells,
    gene_effect: float = Simulation.gene_effect,
    structure_share: float = Simulation.structure_share,
    min_penetrance: float = Simulation.min_penetrance,
    guide_quirk: float = Simulation.guide_quirk,
    well_effect: float = Simulation.well_effect,
    optics_effect: float = Simulation.optics_effect,
    tile_effect: float = Simulation.tile_effect,
    vignetting: float = Simulation.vignetting,
    drug_effect: float = Simulation.drug_effect,
    interaction_effect: float = Simulation.interaction_effect,
    reversal_share: float = Simulation.reversal_share,
    class_effect: float = Simulation.class_effect,
    arm_effect: float = Simulation.arm_effect,
    confounding: float = Simulation.confounding,
    tile_size: int | None = Simulation.tile_size,
    cell_size: float = Simulation.cell_size,
    format: str = Simulation.format,
    seed: int = Simulation.seed,
    force: bool = False,
    config: PathInput | None = None,
) -> Path:
    """Write a simulated screen and its ground truth.

    Parameters
    ----------
    out
        Output directory.
    cells
        Number of cells in the screen.
    genes
        Number of targeted genes.
    guides
        Number of guides for each gene.
    plates
        Number of plates.
    wells
        Number of wells on each plate.
    gene_effect
        Length of a typical gene's shift, in cell-to-cell standard deviations.
    structure_share
        Share of a gene's squared shift that is on small structures; 0 draws none.
    min_penetrance
        Each gene's fraction of responding cells is uniform from this to 1.
    guide_quirk
        Standard deviation of the guide-specific effect on each trait.
    well_effect
        Multiplies every batch effect of wells and plates.
    optics_effect
        Multiplies the wells' differences in blur, gamma, bleed-through and noise.
    tile_effect
        Multiplies the tiles' differences in lamp intensity and focus.
    vignetting
        Fraction of the illumination that is lost in the corners of a tile.
    drug_effect
        If above 0, the length of a drug's shift of every second well.
    interaction_effect
        Length of a gene-by-drug interaction, relative to the gene effect.
    reversal_share
        Share of the interacting active genes whose effect the drug reverses.
    class_effect
        If above 0, the increase in the log odds of mitosis that some genes cause.
    arm_effect
        If above 0, the length of the shift shared by cuts on one chromosome arm.
    confounding
        0 puts every gene in every well; 1 makes two sub-libraries.
    tile_size
        Side of a tile in pixels. By default up to 1,024, and no more than the cells fill.
    cell_size
        Diameter of a typical cell in pixels.
    format
        zarr (NGFF 0.5), zarr2 (NGFF 0.4) or tiff.
    seed
        Random seed.
    force
        Replace a screen that was simulated with other settings.
    config
        A YAML file with values for the arguments that are not passed.

    Returns
    -------
    Path
        The output directory.

    Raises
    ------
    InputError
        If a setting is out of range, or `out` holds another output.
    """
    settings = Simulation(
        cells=cells,
        genes=genes,
        guides=guides,
        plates=plates,
        wells=wells,
        gene_effect=gene_effect,
        structure_share=structure_share,
        min_penetrance=min_penetrance,
        guide_quirk=guide_quirk,
        well_effect=well_effect,
        optics_effect=optics_effect,
        tile_effect=tile_effect,
        vignetting=vignetting,
        drug_effect=drug_effect,
        interaction_effect=interaction_effect,
        reversal_share=reversal_share,
        class_effect=class_effect,
        arm_effect=arm_effect,
        confounding=confounding,
        tile_size=tile_size,
        cell_size=cell_size,
        format=format,
        seed=seed,
    )
    output = DirectoryOutput(Path(out), "screen", compute_fingerprint(asdict(settings)))
    if not output.is_up_to_date(force):
        with output.stage_output(list_entries(settings)) as directory:
            write_screen(settings, directory)
            write_json(directory / MANIFEST, {"settings": asdict(settings)})
        log.info(f"Wrote {cells:,} simulated cells to {output.path / get_image_entry(settings)}.")
    return output.path

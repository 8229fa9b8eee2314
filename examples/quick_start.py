"""From plates to a map of the genes in scanpy, on a small simulated screen. It writes to output/."""

import scanpy as sc

import opscorrect as oc

screen = oc.simulate("output/screen", cells=8000, genes=40, wells=4, gene_effect=2)
print(oc.inspect(plates=screen / "plates.zarr"))

run = oc.train(plates=screen / "plates.zarr", env="well", out="output/run")
adata = oc.embed(run, out="output/embeddings.h5ad")
for key in ("X_raw", "X_zc"):
    auprc = oc.tl.corum_auprc(adata, screen / "complexes.tsv", rep=key)
    print(f"{key}: complex AUPRC {auprc:.2f}, well F1 {oc.tl.well_f1(adata, rep=key):.2f}")

genes = oc.tl.profiles(adata)
sc.pp.scale(genes)
sc.tl.pca(genes, n_comps=10)
sc.pl.pca(genes, color="is_control", show=False).figure.savefig("output/genes.png")

# For the Snakefile, and for the --config option of every command.
# Each section holds options without their dashes. A list repeats an option. Paths start at the working directory.
# As it stands, this file fits the screen of `opscorrect simulate --out screen`.
out: results  # The directory of all outputs.
gpus: 1  # For train and embed; 0 uses the CPU. The Snakefile starts one process for each, or as many as `ranks:` says.

screen:  # For inspect, ingest and train.
  plates: [screen/plates.zarr]
design:  # For inspect and train.
  env: [well]
ingest: {}
train: {}
embed:
  baseline: [by_well]
evaluate:
  corum: screen/complexes.tsv
profiles:
  min_cells: 10
cluster:
  corum: screen/complexes.tsv
explore: {}

# Replaces or adds to the resources of a Snakemake rule, as in `train: {slurm_partition: gpu, runtime: 600}`.
resources: {}

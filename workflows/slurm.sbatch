#!/usr/bin/env bash
# Trains and embeds on two nodes of four GPUs: sbatch slurm.sbatch plates.zarr
# A pre-empted job is queued again, and continues from the step that it reached.
#SBATCH --job-name=opscorrect
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=96G
#SBATCH --time=2:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# srun does not inherit --cpus-per-task in SLURM 22.05 to 23.11. The "--" ends the options of torchrun.
run_on_all_gpus() {
  srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    torchrun --nnodes="$SLURM_NNODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --rdzv-backend=c10d --rdzv-endpoint="$first_node:29500" --rdzv-id="$SLURM_JOB_ID" -m -- opscorrect "$@"
}

run_on_all_gpus train --plates "$1" --env well
run_on_all_gpus embed
opscorrect evaluate
opscorrect profiles

#!/usr/bin/env bash
#SBATCH --job-name=ascwfbp
#SBATCH --nodes=4
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=02:00:00
#SBATCH --requeue
#
# From the checkout, with its Python on PATH:
#     sbatch experiments/slurm.sbatch paper peers --device cuda
# horovodrun needs ssh between the job's nodes. A requeued job resumes if it gets the same nodes.
set -euo pipefail

output="results/slurm-$SLURM_JOB_ID"
mkdir -p "$output"
scontrol show hostnames "$SLURM_JOB_NODELIST" |
    sed "s/\$/ slots=${SLOTS:-${SLURM_GPUS_ON_NODE:-1}}/" > "$output/hostfile"
exec python -m experiments "$@" --hostfile "$output/hostfile" --output "$output"

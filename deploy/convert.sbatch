#!/usr/bin/env bash
# Converts on several nodes.
# SOURCE and OUTPUT are each a bucket's URL, or a folder that all nodes share.
# Usage: sbatch deploy/convert.sbatch SOURCE OUTPUT [flags of mcore-bridge convert]
#SBATCH --job-name=mcore-bridge
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem=8G
#SBATCH --requeue
# A requeued job resumes where it stopped, as long as it has as many ranks.
set -euo pipefail

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Jobs that share a node must not share a rendezvous, which ends with the job that started it.
port=$((20000 + SLURM_JOB_ID % 10000))
# Some versions of srun do not inherit the number of cores.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:$port" --rdzv-id "$SLURM_JOB_ID" \
    -m mcore_bridge convert "$@"

#!/bin/bash
# With matinee and redis-server on PATH:
#     sbatch deploy/slurm/train.sbatch PongNoFrameskip-v4 --out runs/pong [more flags]
# A job that is pre-empted and requeued, or submitted again, resumes from its last checkpoint.
#SBATCH --job-name=matinee
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus=1
#SBATCH --mem=32G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@60

# Slurm signals only this shell, a minute before the time limit. `exec` makes that the run, which saves and exits.
exec matinee train "$@" --continue

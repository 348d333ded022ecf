#!/bin/bash
# `flows train` under Slurm, saved and requeued before each time limit until it has finished:
#
#     sbatch scripts/train.sbatch --model vflow-cifar10 --data cifar10 --logdir runs/vflow
#
# Flags of sbatch, given before the script's name, replace these lines.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# --mpi: pmi2 suits MPICH. For Open MPI, set SLURM_MPI_TYPE=pmix.
# --cpus-per-task: since Slurm 22.05, srun does not inherit it.
# --kill-on-bad-exit would take the first rank's exit code 75 for a failure, and kill those still exiting.
# Instead, the others have --wait seconds to follow.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    --kill-on-bad-exit=0 --wait="${SLURM_WAIT:-60}" flows train "$@"
code=$?
if [ "$code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

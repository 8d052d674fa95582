#!/usr/bin/env bash
# From the project's folder, with one task for each node:
#   sbatch examples/requeue.sbatch python examples/plain_loop.py
#   sbatch examples/requeue.sbatch torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# checkpace saves in time for this. Slurm sets it from 23.02 on.
if [ -z "$SLURM_JOB_END_TIME" ]; then
  SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --job "$SLURM_JOB_ID" --format %e)
  export SLURM_JOB_END_TIME
fi

# A preemption signals this shell too, which has to stay until the save is durable.
trap : TERM
srun examples/launch.sh "$@"
status=$?

# scancel also ends in a save and status 75, but the job is then not RUNNING.
state=$(squeue --noheader --job "$SLURM_JOB_ID" --format %T)
if [ $status -eq 75 ] && [ "$state" = RUNNING ] && [ ! -e STOP ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status

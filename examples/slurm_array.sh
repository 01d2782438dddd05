#!/bin/bash
# Eight workers on one study:  sbatch examples/slurm_array.sh study.yaml [key=value ...]
# The study needs a PostgreSQL `storage`, and an `output` folder that every node sees.
#
#SBATCH --array=1-8
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-task=1
#SBATCH --ntasks=1
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@60
#SBATCH --open-mode=append

python -m trialwatch "$@" &
search=$!

# Pre-emption sends SIGTERM, and Slurm queues the job again by itself. The time limit would end the
# job for good, so at its warning, SIGUSR1, the job asks to be queued again.
trap 'kill -TERM $search' TERM
trap 'out_of_time=1; kill -TERM $search' USR1

wait $search
status=$?
while kill -0 $search 2>/dev/null; do  # a signal ends `wait` before the search has ended
  wait $search
  status=$?
done
if [[ $out_of_time && $status != 0 ]]; then
  # Of one task, $SLURM_JOB_ID is also the whole array's.
  task=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
  scontrol requeue "${task:-$SLURM_JOB_ID}"
fi
exit $status

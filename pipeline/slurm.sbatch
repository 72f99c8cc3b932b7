#!/bin/bash
# A recipe on a Slurm cluster:  sbatch pipeline/slurm.sbatch RECIPE INPUT... -o DIR
#
# Every node must see the inputs, the output folder and this installation of lofarfa[cluster] under the
# same paths. If the job runs out of time, submit the same line again: it resumes.
#SBATCH --job-name=lofarfa
#SBATCH --ntasks=32
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=2G
#SBATCH --time=02:00:00
set -euo pipefail

export OPENBLAS_NUM_THREADS=1
export DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=5m  # for the first worker to start
scratch=$(mktemp -d "$PWD/.dask-XXXXXX")
trap 'kill $(jobs -p) 2>/dev/null; rm -rf "$scratch"' EXIT

# Whoever can reach a Dask scheduler can run code on its workers. So all sides must show a key that
# lives in a private folder, for this job alone.
openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lofarfa \
    -keyout "$scratch/key.pem" -out "$scratch/cert.pem" 2>/dev/null
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True DASK_DISTRIBUTED__COMM__TLS__CA_FILE="$scratch/cert.pem"
for role in SCHEDULER WORKER CLIENT; do
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__CERT=$scratch/cert.pem"
    export "DASK_DISTRIBUTED__COMM__TLS__${role}__KEY=$scratch/key.pem"
done

dask scheduler --protocol tls --host "${SCHEDULER_HOST:-$(hostname)}" --port 0 --no-dashboard \
    --dashboard-address 127.0.0.1:0 --scheduler-file "$scratch/scheduler.json" &
until [ -s "$scratch/scheduler.json" ]; do kill -0 $! && sleep 1 || exit 1; done
address=$(python -c 'import json, sys; print(json.load(open(sys.argv[1]))["address"])' "$scratch/scheduler.json")

srun dask worker "$address" --nthreads 1 --no-dashboard --dashboard-address 127.0.0.1:0 &
lofarfa run "$@" --scheduler "$address"

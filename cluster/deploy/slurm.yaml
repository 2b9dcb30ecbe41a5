# fastpyr detect ... --cluster slurm.yaml
type: slurm # or pbs, sge, lsf, htcondor, oar, moab
workers: 256 # or {minimum: 8, maximum: 256}

# The rest goes to dask_jobqueue.SLURMCluster, and describes one batch job.
queue: batch
cores: 16
processes: 16
memory: 32GB
walltime: "12:00:00"

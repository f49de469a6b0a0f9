"""The CPU resources available to this process."""


def get_cpu_count() -> int:
    """Return the number of usable cores, given CPU affinity (Slurm) and container quotas."""
    from joblib import cpu_count

    return int(cpu_count())

"""Real processes under real faults, judged by exact counts: what each fault costs, a partition, and a soak."""

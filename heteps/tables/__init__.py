"""What workers, servers and the coordinator share about embedding tables."""

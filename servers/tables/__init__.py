"""A shard's rows of the embedding tables."""

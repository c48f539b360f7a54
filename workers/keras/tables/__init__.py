"""`heteps.Embedding`: a layer whose table is on the servers."""

"""The benchmark of large fleets and long epochs."""

"""The check that workers agree on their data and lookup tables: a sample of each, compared with the chief's."""

"""KerasTuner with `distribution_strategy=heteps.Strategy()`: all workers run one search, and train each trial."""

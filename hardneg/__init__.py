"""Hard-negative mining. `hardneg.miners` and `hardneg.models` work without Ray or MLflow."""

__version__ = "0.1.0"

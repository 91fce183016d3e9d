"""Where runs happen and where they are seen: Ray, MLflow and the command line."""

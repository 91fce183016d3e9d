"""Many runs of one recipe: sweeps and comparisons."""

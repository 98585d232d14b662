"""What CI judges: values, claims and baselines."""

"""What an operator is, where it is registered, and how its results are checked."""

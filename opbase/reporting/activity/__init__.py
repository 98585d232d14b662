"""What each stream, engine and pipe did over time, for every picture of it."""

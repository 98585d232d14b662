"""The order and the streams of a queue of launches: proposed by rough costs, proved by dry runs."""

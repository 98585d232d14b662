"""What `model` and `serve` show."""

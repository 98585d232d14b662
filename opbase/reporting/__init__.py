"""Tables, pictures and exported files."""

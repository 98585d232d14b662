"""From `config.json`, and the files beside it, to an architecture."""

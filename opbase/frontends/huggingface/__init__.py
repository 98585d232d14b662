"""Language models from a Hugging Face `config.json`, run as ordinary operator calls."""

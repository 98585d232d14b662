"""Language models from their Hugging Face configs: one decoder, built from parts."""

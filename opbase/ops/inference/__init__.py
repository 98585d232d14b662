"""What serving a language model adds: KV caches, latent attention and quantised weights."""

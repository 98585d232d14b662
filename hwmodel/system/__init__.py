"""The host, streams, DMA, dispatch, the fabric between chips, and the trace."""

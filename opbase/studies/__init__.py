"""Questions that take many runs, or a close look at one."""

"""The tables that describe a run, for the terminal and the page alike."""

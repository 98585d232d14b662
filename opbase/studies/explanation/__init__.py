"""Why a run took the time that it did."""

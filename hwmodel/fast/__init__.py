"""The default engine: recurrences, periods and closed forms."""

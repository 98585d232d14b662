"""What every layer shares: dtypes, formats, errors, and the reading of files."""

"""Files that stand for programs. Each ends in ordinary opbase calls."""

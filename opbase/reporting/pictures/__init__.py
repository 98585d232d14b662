"""The PNG files."""

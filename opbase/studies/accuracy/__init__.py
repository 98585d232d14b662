"""The simulator against a folder of measurements from real chips."""

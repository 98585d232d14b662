"""Memory planning: live ranges, and their packing into one arena."""

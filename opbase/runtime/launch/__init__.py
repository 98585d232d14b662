"""From an operator's call to a task on a stream."""

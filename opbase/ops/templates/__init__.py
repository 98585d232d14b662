"""The machinery that the operator families share."""

"""Searching for the fastest tilings and params of a workload."""

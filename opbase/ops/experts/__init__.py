"""Mixture of experts: choosing experts, moving tokens to them and back, and the whole layer."""

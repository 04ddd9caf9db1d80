"""Robustness evaluation."""

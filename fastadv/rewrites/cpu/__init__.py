"""Rewrites that apply only on a CPU."""

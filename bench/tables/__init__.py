"""Formats result files as Markdown tables for the docs."""

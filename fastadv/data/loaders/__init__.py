"""Loaders that put each training batch on the device."""

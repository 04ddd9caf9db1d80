"""`fastadv doctor`: parity checks of every kernel and execution path on one device."""

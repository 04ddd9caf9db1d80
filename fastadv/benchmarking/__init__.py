"""`fastadv bench` and `fastadv profile`."""

"""Looking at a running server: `wait`, `watch` and `status`."""

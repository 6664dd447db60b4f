"""The saved choice of a rung and a build: `use` and `pin`."""

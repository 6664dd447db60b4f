"""Come from other launchers, and go back to them."""

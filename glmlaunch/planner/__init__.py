"""Predict a rung's memory without reading weights. A prediction never admits a launch."""

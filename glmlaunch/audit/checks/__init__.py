"""The checks. Each trial asks the speculating server, then the plain one, and judges once both are gone."""

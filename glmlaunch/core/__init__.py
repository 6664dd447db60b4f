"""The nouns: rung, target, profile, setup, measurement, selection, flags, command, secrets."""

"""Build a ladder with as few loads as will do."""

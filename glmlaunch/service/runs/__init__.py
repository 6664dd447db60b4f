"""One run of a server: how it is started, what is noted of it, and how it ended."""

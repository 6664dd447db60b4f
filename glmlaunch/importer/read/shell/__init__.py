"""Work out what a bash script would launch, without running any of it."""

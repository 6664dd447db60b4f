"""What we know of the machine: GPUs, processes, files, hashes and systemd."""

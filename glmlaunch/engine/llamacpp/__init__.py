"""What we know of llama.cpp: its flags, its log lines, its devices, MTP and its projection."""

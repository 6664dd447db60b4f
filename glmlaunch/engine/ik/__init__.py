"""What we know of ik_llama.cpp: its flags, its devices, its dry run and its answers."""

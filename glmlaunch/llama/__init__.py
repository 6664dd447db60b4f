"""What we know of llama.cpp: build files, flags, GGUF headers, the child server, HTTP and log lines."""

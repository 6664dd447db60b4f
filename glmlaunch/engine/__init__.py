"""What all servers share: a build, a child server, a running one, and an HTTP client."""

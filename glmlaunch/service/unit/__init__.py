"""The systemd units: their text, their installation, and starting and stopping them."""

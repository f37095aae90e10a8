"""What `tiled doctor` looks at. Nothing here changes the host, or opens a card."""

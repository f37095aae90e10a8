"""What runs in a consumer over its channels: blocks, feeds, capture files and recording."""

"""What the commands in `studies` share."""

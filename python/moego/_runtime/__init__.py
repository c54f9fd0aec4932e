"""What the three packages share on their way to the Go core."""

"""What the public packages share on their way to the Go core. It imports none of them."""

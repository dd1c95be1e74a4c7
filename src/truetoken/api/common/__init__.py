"""What the protocols share: reading bodies, sending replies and streams, and errors."""

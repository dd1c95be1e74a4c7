"""What the commands that work through a file share: flags, progress, output and resuming."""

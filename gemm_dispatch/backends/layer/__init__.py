"""What the backends' expert layers share."""

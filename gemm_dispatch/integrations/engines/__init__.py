"""What the plug-ins of serving engines share. Nothing here imports an engine."""

"""All that knows a run folder or a checkpoint file."""

"""What a run writes into its folder: checkpoint files, logs, image hashes, the lock and the mirror."""

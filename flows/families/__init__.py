"""The built-in models. Each family is one file, which lists its presets in `PRESETS`."""

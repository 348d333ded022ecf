"""Readers of the formats that images come in. `walk.py` recognises each by content and calls its reader."""

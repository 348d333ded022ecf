"""Files that earlier versions wrote, brought to today's form as they are loaded.

No other code knows the older forms. Each module here deals with one kind of file.
"""

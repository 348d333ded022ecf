"""`flows prepare`: from the files that people have to the array store."""

"""A reader for each format of data file. All but the one for text yield records.

A new format needs a module here with a `read` function, a `FileFormat` that `detect.py`
recognises, and an entry in `RECORD_READERS` in `data/documents.py`.
"""

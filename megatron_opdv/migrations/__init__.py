"""Opens what earlier releases stored. The rest of the package knows only today's formats.

Whatever a user stored with one release must open, whole, in every later one. Each module here covers one kind
of stored thing, and returns it as this release would have written it. Reading migrates in memory and never
writes, because a stored run may be read-only.

When a stored format gains a key, give the key its earlier meaning here, and test that on a record as the
earlier release wrote it. Raise the format's version in `storage.py` only if old readers would misread it.
"""

"""The readers of annotation formats and of PDFs. `labelling/source.py` chooses among them."""

"""Documents from users' files, for `kernelproof tokenize` and the notebooks alike. `documents.py` is the way in."""

"""The HTML pages: what a set holds, and what an INT8 model has lost."""

"""`heteps run --on ray`. Only `site.py` imports Ray."""

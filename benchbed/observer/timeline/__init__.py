"""Records a whole run from inside its process, for `benchbed watch`.

`spec/timeline.py` describes the files that it writes.
"""

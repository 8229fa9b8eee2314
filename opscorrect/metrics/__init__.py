"""Scores and statistics on arrays. Labels are integer codes, and -1 is a missing label."""

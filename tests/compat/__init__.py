"""Releases from git history, beside today's code.

The last one's examples and configs run; public names, flags, metrics and status keys are compared;
and the captures that each release wrote are opened.
"""

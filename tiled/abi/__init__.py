"""Layouts and messages: what two processes, or the plain and compiled halves of one, agree on."""

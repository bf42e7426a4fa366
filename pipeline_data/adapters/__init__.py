"""Resumable streams of raw records."""
